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

cuDNN's attention is a stand-in with the real one's faults. It launches nothing, and is off unless a test asks for
`with_cudnn_attention`. The interpreter lacks `libdevice` and multiplies bf16 wrongly, so only simple Inductor kernels
give numbers. Two traits of CUDA's kernels cannot be shown: its dropout draws other masks for half than for fp32, and
an embedding's `max_norm` races on repeated tokens.
"""
