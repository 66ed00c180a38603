"""What `import amp_C`, apex's extension, finds under `ampfx run`."""

from ampfx.amp._multi_tensor import multi_tensor_l2norm, multi_tensor_scale

__all__ = ["multi_tensor_l2norm", "multi_tensor_scale"]
