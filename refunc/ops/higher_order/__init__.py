"""What each higher-order op does. To add one, add its line to `rules.RULES`."""
