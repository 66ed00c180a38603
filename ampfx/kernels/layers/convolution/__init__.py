"""Private. What works around torch's half convolutions."""
