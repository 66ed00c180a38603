"""Private. Passes that choose kernels and layouts for the planned dtypes."""
