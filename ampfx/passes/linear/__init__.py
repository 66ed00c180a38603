"""Private. The linear node, and the passes that set its fields."""
