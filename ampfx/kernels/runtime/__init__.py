"""Private. What all kernels share: compiling, launching, and the check at first use."""
