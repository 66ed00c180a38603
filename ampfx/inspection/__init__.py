"""Private. What a transformed model does, for people to read."""

__all__: list[str] = []
