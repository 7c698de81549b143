"""Drop-ins for torch's entry points, and the workarounds for its tracers."""
