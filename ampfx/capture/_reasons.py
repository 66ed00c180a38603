"""Why code is in no graph, in plain words. Dynamo's own are meant for those who work on it."""

from __future__ import annotations

import re
import traceback

from ampfx._errors import brief, is_own_file
from ampfx.passes._node_info import NotPlannableError
from ampfx.passes._pipeline import PassError

REPORT = "That is a fault in ampfx; please report it."
CHECKPOINT_WITH_SIDE_EFFECT = "it is checkpointed, and changes an object or a cache as it runs"
_PLAIN_WORDS = (
    (r"HOP|HigherOrderOperator|[Cc]heckpoint", CHECKPOINT_WITH_SIDE_EFFECT),
    (r"[Dd]ata.dependent (branch|jump|assert)|Could not guard", "it branches on a tensor's value"),
    (r"Tensor\.(item|tolist)|[Dd]ata.dependent|\.numpy", "it turns a tensor into Python numbers"),
    (r"[Dd]ynamic shape|[Dd]ynamic slic", "a size depends on a tensor's values"),
    (r"RNN|GRU|LSTM", "torch cannot trace its recurrent layers"),
    (r"graph_break\(\)", "it asks for a graph break"),
    (r"disable", "it is under torch.compiler.disable"),
    (r"marked as skipped|builtin|[Ll]ogger", "it calls a function that torch cannot trace, such as print"),
)
_ANY_OTHER = "torch cannot trace this code"


def reason_for(message: str) -> str:
    """For the message of a graph break or of a failed capture. A break of ampfx's own has its words already."""
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    own = next((line.partition("Message: ")[2] for line in lines if "Message: " in line), "None")
    if own != "None":
        return own[:160]
    title = lines[0] if lines else ""
    words = next((words for pattern, words in _PLAIN_WORDS if re.search(pattern, title)), None)
    return words or (f"{_ANY_OTHER}: {title[:120]}" if title else _ANY_OTHER)


def reason_for_error(error: BaseException) -> str:
    """For a capture that has raised. A model's own fault raises again in the scope, so this is never shown for one."""
    cause = getattr(error, "inner_exception", error)
    if isinstance(cause, (NotPlannableError, PassError)):
        return str(cause)
    fault = _own_fault(cause)
    return reason_for(str(cause)) if fault is None else f"{fault}. {REPORT}"


def _own_fault(error: BaseException) -> str | None:
    """What has failed, if an error began in ampfx's own code."""
    while error.__cause__ or error.__context__:
        error = error.__cause__ or error.__context__ or error
    frames = traceback.extract_tb(error.__traceback__)
    # torch's kernels raise a RuntimeError in the frame that calls them.
    is_own = frames and is_own_file(frames[-1].filename) and not isinstance(error, RuntimeError)
    return f"ampfx's {frames[-1].name} failed ({brief(error)})" if is_own else None
