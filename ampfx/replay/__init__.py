"""`ampfx.cuda_graph`: a whole training step, replayed from CUDA graphs."""
