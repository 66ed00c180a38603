"""Private. The `ampfx` command."""
