"""Gives one reader of a fused op's result a result of its own, so that the op's kernel adds their gradients."""

from __future__ import annotations

import operator
from typing import Any

from torch.fx import Node

from ampfx._dtypes import HALF
from ampfx.passes._aliases import is_barrier, is_written, may_be_watched
from ampfx.passes._node_info import info, is_added_cast, planned, tensor_inputs
from ampfx.passes._patterns import add_before, nodes_between, reads_only_sizes
from ampfx.passes._rewrite import hand_over
from ampfx.passes.linear._node import linear_of


def second_reader(result: Node) -> Node | None:
    """Its cast to half, if it has one, or else its last reader. Linear layers add up their gradients themselves."""
    readers = sorted(each for each in result.users if result in tensor_inputs(each) and not reads_only_sizes(each))
    if len(readers) < 2 or is_written(result) or may_be_watched(result):
        return None
    cast = next((each for each in readers if is_added_cast(each) and planned(each).dtype in HALF), None)
    has_cast = cast is not None and not is_written(cast) and not any(map(is_barrier, nodes_between(result, cast)))
    others = [each for each in readers if linear_of(each) is None]
    return cast if has_cast else others[-1] if others and cast is None else None


def second_value(result: Node, reader: Node) -> Any:
    return planned(reader if is_added_cast(reader) and planned(reader).dtype in HALF else result)


def give_second_result(result: Node, reader: Node, value: Any) -> None:
    """`result` is the first item of a fused op's results."""
    second = add_before(result.next, operator.getitem, (result.args[0], 1), value)
    info(second).channels_last = info(result).channels_last
    if value.dtype is planned(result).dtype:
        reader.replace_input_with(result, second)
    else:
        hand_over(reader, second)
