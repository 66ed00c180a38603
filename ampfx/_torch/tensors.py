"""Tensors: their memory, versions and containers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

from ampfx._torch import private

__all__ = ["FakeTensor", "tree_flatten", "tree_leaves", "tree_map"]
is_fake: Callable[[Any], bool] = private("_subclasses.fake_tensor.is_fake")


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or itself."""
    base = tensor._base
    return tensor if base is None else base


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether a tensor's numbers are those at its address: it is not sparse, nested, batched by vmap, or lazy."""
    strided = tensor.layout is torch.strided and not tensor.is_nested and torch._C._has_storage(tensor)
    return strided and not (tensor.is_neg() or tensor._is_zerotensor())


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a kernel may read this tensor through its address."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_plain_memory(tensor)


def is_functorch_wrapped(tensor: torch.Tensor) -> bool:
    return torch.func.debug_unwrap(tensor, recurse=False) is not tensor


def ordinary_alias(tensor: torch.Tensor) -> torch.Tensor:
    """An inference tensor as an ordinary one, whose views know their base."""
    with torch.inference_mode(False):
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return empty.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def swap_data(one: torch.Tensor, other: torch.Tensor) -> None:
    """Exchange all that two tensor objects stand for, autograd's records included."""
    torch._C._swap_tensor_impl(one, other)


def storage_id(tensor: torch.Tensor) -> int:
    """What tells one run of memory from another, read without touching it."""
    return int(torch._C._storage_address(tensor))  # type: ignore[attr-defined]


def tensors_on_storage(tensor: torch.Tensor) -> int:
    """How many live tensors share this one's memory, itself included."""
    storage = tensor.untyped_storage()  # This object counts as a user too.
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def storage_ids(tensors: Iterable[torch.Tensor]) -> list[int | None]:
    """`storage_id` of each, or None for a subclass and for one that has no single storage."""
    has_storage, address = torch._C._has_storage, torch._C._storage_address  # type: ignore[attr-defined]
    return [address(each) if type(each) is torch.Tensor and has_storage(each) else None for each in tensors]


def with_storage(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor inside any wrappers of `torch.func`, or None if it has no single storage."""
    tensor = torch.func.debug_unwrap(tensor)
    return tensor if torch._C._has_storage(tensor) else None


def is_at_most(size: int | torch.SymInt, most: int) -> bool:
    """For a size that varies, the graph is captured again when the answer changes."""
    return guard_or_false(size <= most)


PARAMETER_MARK = "_is_param"
"""The attribute by which a tensor of any class counts as a `Parameter`."""


def pass_as_parameter(tensor: torch.Tensor) -> None:
    """Make `isinstance(tensor, Parameter)` true of a tensor, and of the one that it is a view of."""
    for each in (tensor, base_of(tensor)):
        if not isinstance(each, torch.nn.Parameter):
            setattr(each, PARAMETER_MARK, True)


def is_module_state(tensor: torch.Tensor) -> bool:
    """Whether Dynamo has met this tensor as a module's parameter, buffer or attribute."""
    return hasattr(tensor, "_dynamo_static_input_type")


def watch_for_writes(tensor: torch.Tensor) -> None:
    """Make a tensor's memory copy-on-write. Nothing shares it, so its next write only ends that, and copies nothing."""
    with contextlib.suppress(RuntimeError):  # Memory that torch did not allocate stays as it is, and counts as written.
        torch._lazy_clone(tensor.detach())


is_unwritten: Callable[[torch.Tensor], bool] = private("_C._is_cow_tensor")
"""Whether nothing has written to a tensor since `watch_for_writes`. Unlike its version, this sees `.data`."""


def guard_metadata(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """A quick test of whether as many other objects are tensors of these types, dtypes, devices, sizes and strides."""
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


empty_on_current_gpu: Callable[..., torch.Tensor] = private("_C._dynamo.guards._empty_strided_cuda")
"""`empty_strided(size, stride, dtype)`, at a third of the cost."""
NO_TORCH_FUNCTION: Any = torch.nn.Parameter.__torch_function__


def without_memory(kind: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """A contiguous tensor of a subclass, whose `__torch_dispatch__` must supply its numbers."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def versions_of(tensors: Iterable[torch.Tensor]) -> list[int]:
    return [0 if each.is_inference() else each._version for each in tensors]


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """A sparse tensor's values, sharing its memory."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, or a plain tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def size_hint(size: int | torch.SymInt) -> int:
    """A size's value in the call being traced, read without adding a guard."""
    return size if isinstance(size, int) else int(size.node.hint or 1)


def value_hint(number: torch.SymInt | torch.SymFloat) -> int | float:
    """As `size_hint`, for any number."""
    hint: Any = number.node.hint
    return 1 if hint is None else hint  # type: ignore[no-any-return]


def expression_of(size: int | torch.SymInt) -> Any:
    """What compares equal for sizes that are always equal, without adding a guard."""
    return size if isinstance(size, int) else size.node.expr


def metadata_of(tensor: torch.Tensor, size_of: Callable[[Any], Any] = expression_of) -> tuple[Any, ...]:
    """All of a dense tensor but its numbers."""
    return tensor.dtype, tensor.device, tuple(map(size_of, (*tensor.shape, *tensor.stride()))), tensor.requires_grad
