"""Private. `transform`, its options, and all that it attaches to a model's modules."""
