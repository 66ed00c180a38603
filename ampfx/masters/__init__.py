"""Private. The fp32 masters of weights that are stored in half."""
