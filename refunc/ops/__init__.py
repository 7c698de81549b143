"""What one call does: its writes, its views, its functional form and its fake value."""
