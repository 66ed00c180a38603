"""Private. Passes that give each node its dtype and write the casts."""
