"""Private. The step's four operations, each as a reference and in Triton, Numba and foreach ops."""
