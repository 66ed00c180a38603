"""The reports' pages, in a real browser."""

import os
import shutil

import pytest
import torch
from kit import F16, Net, linear
from test_diagnose import X, mean_square, stack
from torch import nn

import ampfx

HOSTILE = "</script><img src=x onerror=alert(1)><!--&amp;\u2028/* data */"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("needs chromium on the PATH, or its path in CHROMIUM")
    with playwright.sync_playwright() as driver:
        yield (launched := driver.chromium.launch(executable_path=path))
        launched.close()


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page from a file. It may ask for nothing else, and raise nothing."""
    page, faults = browser.new_context(offline=True, viewport={"width": 1300, "height": 900}).new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
    page.on("request", lambda request: request.url.endswith("page.html") or faults.append(request))

    def go(html):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield go
    page.context.close()
    assert not faults


@pytest.fixture(scope="module")
def plan():
    return ampfx.explain(ampfx.transform(stack(*[1] * 32), "O2")[0], X)


def test_a_deep_plan_opens_folded_and_can_be_unfolded(visit, plan):
    page = visit(plan.to_html())
    assert 32 < page.locator(".item").count() < 60
    before = page.locator(".op").count()
    page.locator(".group", has_text="▸ 17").click()
    assert page.locator(".op").count() == before + 5
    page.click("#unfold")
    assert page.locator(".op").count() == len(plan.rows)
    assert page.locator("#graph circle.bf16").count() == sum(row.dtype == "bf16" for row in plan.rows)
    assert page.locator("#graph rect.cast").count() == sum(row.casts > 0 for row in plan.rows)
    assert page.locator("#graph path").count() == len(plan.rows) - 1
    page.click("#fold")
    assert page.locator(".group[aria-expanded=true]").count() == 0


def test_search_and_details(visit, plan):
    page = visit(plan.to_html())
    page.fill("#search", "17.DOWN linear")
    assert page.inner_text("#count") == f"1 of {len(plan.rows)} ops"
    page.locator(".op").press("Enter")
    details = page.inner_text("#details")
    for part in ("linear in 17.down", "allow list", "test_diagnose.py:", "return x + self.down(", "relu in 17"):
        assert part in details


def test_a_diagnosis_shows_the_culprit_and_the_ranges(visit):
    page = visit(ampfx.diagnose(stack(1, 1e6), X, dtype=F16, loss=mean_square).to_html())
    assert "first non-finite" in page.inner_text(".op.chosen")
    assert "keep_fp32=['2.down']" in page.inner_text("#summary")
    chart = page.locator("figure").first
    bar, limit = chart.locator("rect.bad", has_text="2.down"), chart.locator("line.limit").first
    assert float(bar.get_attribute("y")) < float(limit.get_attribute("y1"))
    chart.locator("rect").first.click()
    assert page.inner_text("#details h2") == "linear in 0"
    assert page.locator("figure").count() == 2


@pytest.mark.parametrize("kind", ["plan", "diagnosis", "notebook"])
def test_names_and_source_lines_stay_text(visit, kind):
    model = Net(
        lambda m, x: m.parts[HOSTILE](x) if "<b>bold</b>" else x, parts=nn.ModuleDict({HOSTILE: linear(8, 8, 7e4)})
    )
    report = ampfx.explain(ampfx.transform(model)[0], X) if kind == "plan" else ampfx.diagnose(model, X, dtype=F16)
    page = visit(report._repr_html_() if kind == "notebook" else report.to_html())
    page = page.frame_locator("iframe") if kind == "notebook" else page
    page.locator(".op").click()
    assert HOSTILE in page.locator("#details h2").text_content()
    assert "<b>bold</b>" in page.locator("#details code").text_content()
    assert page.locator("img, b").count() == 0


def test_a_model_with_no_ops(visit):
    assert visit(ampfx.diagnose(nn.Identity(), X).to_html()).inner_text("#totals") == "0 ops"


def test_reports_are_written_to_files(plan, tmp_path):
    assert plan.to_html(tmp_path / "a") == (tmp_path / "a").read_text(encoding="utf-8")
    assert plan.to_json(str(tmp_path / "b")) == (tmp_path / "b").read_text(encoding="utf-8")
    with pytest.raises(ampfx.AmpfxError, match="folder that exists"):
        plan.to_html(tmp_path / "none" / "a")


@pytest.mark.parametrize("capture", [True, False], ids=["graph", "scope"])
def test_rows_know_their_inputs(capture):
    model = Net(lambda m, x: (h := m.a(x).t().clone()).exp() + torch.zeros_like(h) + h, a=linear(8, 8))
    rows = ampfx.explain(ampfx.transform(model, capture=capture)[0], X).rows
    assert [(row.op, row.inputs) for row in rows] == [("linear", ()), ("exp", (0,)), ("add", (1,)), ("add", (2, 0))]
