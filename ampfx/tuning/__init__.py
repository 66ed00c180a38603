"""`tune`, and the timing of training steps that the benchmarks share with it."""
