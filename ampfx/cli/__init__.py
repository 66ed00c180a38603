"""Private. The `ampfx` command."""

__all__: list[str] = []
