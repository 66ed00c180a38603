"""Private. The step's kernels, the fused layers, and the runtime that they share."""
