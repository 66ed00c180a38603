"""Private. `activation_memory` for a graph that runs eagerly: stretches of it become checkpoints.

A compiler's partitioner does this for compiled graphs. It traces plain ops, so it would take the fused layers, the
dropout masks, shared blocks and second derivatives from an eager graph.
"""
