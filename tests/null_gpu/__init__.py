"""The null GPU: two CUDA devices whose memory is host memory and whose kernels do nothing.

torch's real CUDA host code runs on it, so ampfx takes the paths that it takes on a GPU. docs/gpu.md says what it can
and cannot show.

    driver.c        stands in for the CUDA runtime, the driver and cuBLAS, and logs each launch
    launch.py       builds that library, and starts a process with it preloaded
    counters.py     reads its log of launches and host waits
    ops.py          has the CPU's kernels fill in each op's numbers
    interpreter.py  has Triton's interpreter work on the same memory
    replay.py       records a CUDA graph's capture, and computes its replays
    references.py   the numbers of ops for which the CPU has no kernel, or a different one
"""
