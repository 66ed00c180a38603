"""The fp32 tensors in a state dict at O2. They are copies, and yet a write to one reaches the model, as in fp32."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from ampfx._torch.modes import no_subclass_functions
from ampfx._torch.tensors import PARAMETER_MARK, is_plain_memory, storage_id, tree_leaves, version_of
from ampfx.masters._master_weight import MasterWeight, master_of

_OPERATORS = ("setitem", "iadd", "isub", "imul", "itruediv", "idiv", "ifloordiv", "imod", "ipow")
_WRITE_NO_NUMBER = ("requires_grad_", "detach_", "share_memory_", "set_", "resize_", "resize_as_", "rename_")
_COLLECTIVES = ("broadcast", "all_reduce", "reduce", "recv")


def export(master: MasterWeight, state_dict: dict[str, Any], key: str) -> torch.Tensor:
    """The master for a state dict. Tied weights get one tensor."""
    if master.exported is not None:
        earlier_key, reference = master.exported
        earlier = reference()
        if earlier is not None and earlier_key != key and state_dict.get(earlier_key) is earlier:
            return earlier  # type: ignore[return-value]
    value = master.value()
    if type(value) is torch.Tensor and not value.is_meta:
        value = _Link(master, value).attach(value)
    master.exported = key, weakref.ref(value)
    return value


class _Link:
    """The tie between one exported tensor, with all its views, and the weight that it came from."""

    def __init__(self, master: MasterWeight, value: torch.Tensor) -> None:
        self._param, self.value = weakref.ref(master.param), value
        self._version = version_of(master.param), master.writes

    def attach(self, alias: torch.Tensor) -> ExportedWeight:
        exported: Any = alias.detach() if alias is self.value else alias
        exported.__class__ = ExportedWeight  # Unlike `as_subclass`, this makes no further view.
        exported._link = self
        return exported  # type: ignore[no-any-return]

    def _master(self) -> MasterWeight | None:
        param = self._param()
        return None if param is None or param.shape != self.value.shape else master_of(param)

    def before_write(self) -> None:
        """In fp32 the tensor would be the weight itself, so the write must act on the present value."""
        master = self._master()
        if master is not None and (master.is_replayed or self._version != (version_of(master.param), master.writes)):
            self.value.data.copy_(master.value())

    def after_write(self) -> None:
        master = self._master()
        if master is not None:
            master.store_update(self.value.to(master.param.device))
            self._version = version_of(master.param), master.writes


class ExportedWeight(torch.Tensor):
    """A master weight in a state dict, or a view of one. Its copies, and what it computes, are plain tensors."""

    _link: _Link

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with no_subclass_functions():
            written = _links_in(_written_by(func, args, kwargs))
            for link in written:
                link.before_write()
            result = func(*args, **kwargs)
            for link in written:
                link.after_write()
            links = {storage_id(link.value): link for link in _links_in((args, kwargs))}
            given = set(map(id, tree_leaves((args, kwargs))))
            results = result if isinstance(result, (tuple, list)) else [result]
            for each in results:
                is_new = type(each) is torch.Tensor and id(each) not in given and is_plain_memory(each)
                if is_new and storage_id(each) in links:
                    links[storage_id(each)].attach(each)
        return result

    def _plain(self) -> torch.Tensor:
        with no_subclass_functions():
            return self.data.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._plain().clone().detach().requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __setattr__(self, name: str, value: Any) -> None:
        # `nn.Parameter(tensor)` marks a subclass instead of converting it. That new weight is to be an ordinary one.
        if name == PARAMETER_MARK and value:
            del self._link
            self.__class__ = torch.nn.Parameter  # type: ignore[assignment]
        else:
            super().__setattr__(name, value)


def _links_in(values: Any) -> list[_Link]:
    return list(dict.fromkeys(each._link for each in tree_leaves(values) if isinstance(each, ExportedWeight)))


def _written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments to which a call writes. It must be known beforehand, so it goes by torch's naming."""
    name = getattr(func, "__name__", "").partition(".")[0]
    if name.startswith("__"):
        writes = name.strip("_") in _OPERATORS
    else:
        writes = (
            (name.endswith("_") and name not in _WRITE_NO_NUMBER) or name in _COLLECTIVES or bool(kwargs.get("inplace"))
        )
    return (args[:1] or kwargs.get("tensor")) if writes else kwargs.get("out")
