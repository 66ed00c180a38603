"""Private. `explain`: what a call ran."""
