"""The manual's code runs, its links lead somewhere, and what it copies from the source is current."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import ampfx
from ampfx.passes._pipeline import OPTIONAL

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES[1:])), ids=lambda page: page.name)
def test_a_pages_code_runs_after_the_readmes(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    try:
        for code in (blocks(PAGES[0])[0], *blocks(page)):
            exec(code, names)
    finally:
        ampfx.amp._amp_state.__init__()
    assert all(param.isfinite().all() for param in names["model"].parameters())


def test_the_manual_shows_the_real_plan():
    names = {}
    exec(blocks(PAGES[0])[0], names)
    printed = " ".join(str(ampfx.explain(names["model"], names["x"])).split())
    for line in blocks(ROOT / "docs/reports.md", "text")[0].splitlines():
        assert " ".join(line.removesuffix("...").split()) in printed


@pytest.mark.parametrize("lane", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("page", ["README.md", "docs/vision.md"])
def test_the_decorated_step_trains(page, lane):
    names, code = {"torch": torch, "ampfx": ampfx}, "".join(blocks(ROOT / page)[: 2 if page == "README.md" else 1])
    exec(code.replace("randn(200,", "randn(2,"), names)
    assert sum(names["losses"][-5:]) < sum(names["losses"][:5])


def test_the_op_lists_and_the_passes_are_current():
    assert runpy.run_path(str(ROOT / "docs/make_op_lists.py"))["page"]() == (ROOT / "docs/op-lists.md").read_text()
    text = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    assert [name for name in OPTIONAL if f"`{name}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for link in re.findall(r"\]\((?!https://)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], (
            link
        )
