"""Private. What a transformed model does, for people to read."""
