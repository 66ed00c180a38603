"""Sizes that vary, for a graph that is compiled outside Dynamo."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._guards import CompileContext, TracingContext, compile_context, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from ampfx._torch.modes import symbolic_sizes


class VaryingSizes:
    """Makes a compiler's fake inputs, and tells afterwards for which sizes its code holds."""

    def __init__(self) -> None:
        self._shapes = ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._shapes, allow_non_fake_inputs=True)
        self._sizes: list[Any] = []

    def add(self, value: int) -> torch.SymInt:
        """A size that is independent of the others."""
        source = ConstantSource(f"size_{len(self._sizes)}")
        symbol = self._shapes.create_symbol(value, source, DimDynamic.DYNAMIC)
        self._sizes.append(self._shapes.create_symintnode(symbol, hint=value, source=source))
        return self._sizes[-1]  # type: ignore[no-any-return]

    def size(self, expression: Any, value: int) -> Any:
        """For an expression in the sizes that have been added."""
        return self._shapes.create_symintnode(expression, hint=value)

    def tensor(self, like: torch.Tensor, shape: Sequence[Any], strides: Sequence[Any]) -> torch.Tensor:
        with self._mode, symbolic_sizes():
            made = torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)
            is_weight = isinstance(like, torch.nn.Parameter)
            return (
                torch.nn.Parameter(made, like.requires_grad) if is_weight else made.requires_grad_(like.requires_grad)
            )

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Inside, a backend finds what it would in Dynamo."""
        with (
            torch._dynamo.convert_frame.compile_lock,
            compile_context(CompileContext(None)),
            tracing(TracingContext(self._mode)),
        ):
            yield

    def guard(self) -> Callable[[Sequence[int]], bool]:
        """A test of the sizes, in the order in which they were added."""
        code = self._shapes.produce_guards_expression(self._sizes)
        return lambda sizes: not code or self._shapes.evaluate_guards_expression(code, sizes)
