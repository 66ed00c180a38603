"""Every private torch name that ampfx uses, by subject, for torch 2.11 to 2.14.

Nothing here changes torch. It edits only objects that ampfx made for itself, such as its own Dynamo callback.
"""

from __future__ import annotations

import operator
from typing import Any, NoReturn

import torch
import torch._dynamo


def private(path: str) -> Any:
    """One of torch's functions or classes. If this release lacks it, only the code that calls it fails.

    It is torch's own object, since Dynamo knows many by identity, and the scope calls some for each op.
    """

    def lacking(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"This needs torch.{path}, which torch {torch.__version__} does not have. ampfx is tested with torch 2.11 "
            "to 2.14; install one of those, or a newer ampfx."
        )

    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return type(path, (), {"__new__": lacking})
