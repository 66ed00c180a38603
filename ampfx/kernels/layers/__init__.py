"""Private. Fused layers: each a definition in torch ops, and kernels for its forward and backward."""
