"""Write op-lists.md from the table that ampfx uses: python docs/make_op_lists.py"""

import textwrap
from collections.abc import Iterable
from pathlib import Path

from ampfx.rules import _lists

PAGE = Path(__file__).with_name("op-lists.md")


def section(title: str, rule: str, names: Iterable[str]) -> str:
    listed = textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 120, break_on_hyphens=False)
    return f"{title}\n\n{rule}\n\n{listed}\n"


def page() -> str:
    start = (
        "# The op lists\n\n"
        "`python docs/make_op_lists.py` writes this page from `ampfx/rules/_lists.py`. A name covers the function,\n"
        "the "
        "method, the operator and the in-place form. An op in no list runs in fp32. [Levels](levels.md) has the\n"
        "exceptions; `allow=` and `deny=` move an op for one model.\n"
    )
    parts = [start, section("## Allow", "They run in half.", _lists.ALLOW)]
    parts += [
        section("## Deny" * (not at), f"In fp32, because {why}:", names)
        for at, (why, names) in enumerate(_lists.DENY.items())
    ]
    parts += [
        section("## Deny in fp16", f"They follow in bf16. In fp16 they run in fp32, because {why}.", names)
        for why, names in _lists.DENY_FP16.items()
    ]
    parts += [
        section(
            "## Follow", "They run in the dtype that arrives.", _lists.FOLLOW - set().union(*_lists.DENY_FP16.values())
        ),
        section("## Promote", "They run in half if all their inputs are half, and else in fp32.", _lists.PROMOTE),
        section("## Batchnorm", "Input and output keep their dtype; the rest is fp32.", _lists.BATCHNORM),
        section("## Low-level kernels", "They are tried as extension ops are, but in half first.", _lists.KERNELS),
    ]
    return "\n".join(part.lstrip("\n") for part in parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
