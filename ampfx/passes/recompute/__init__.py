"""Private. `activation_memory`: stretches of a graph become checkpoints, for every backend.

A compiler's own memory budget is not used. It draws random numbers again, and reads buffers that have since changed:
https://github.com/pytorch/pytorch/issues/190758 and https://github.com/pytorch/pytorch/issues/197039
"""
