"""The reports' pages, in a real browser."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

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


def tab_to(page, selector):
    for _ in range(80):
        page.keyboard.press("Tab")
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
    pytest.fail(f"Tab does not reach {selector}")


@pytest.fixture(scope="module")
def overflow():
    return ampfx.diagnose(stack(1, 1e6, 1), X, dtype=F16, loss=mean_square)


def test_all_of_a_diagnosis_works_by_keyboard(visit, overflow):
    page = visit(overflow.to_html())
    page.evaluate("addEventListener('copy', () => (window.copied = getSelection().toString()))")
    tab_to(page, "#summary a")
    tab_to(page, ".fix button")
    page.keyboard.press("Enter")
    assert page.evaluate("copied") == page.inner_text(".fix code")
    assert "keep_fp32=['2.down']" in page.inner_text(".fix code")
    tab_to(page, "figure rect")
    for key in ("End", "Home", "ArrowRight", "ArrowLeft", "Enter"):
        page.keyboard.press(key)
    assert (page.inner_text("#details h2"), page.locator(".chosen:focus").count()) == ("linear in 0", 1)
    for key in ("ArrowDown", " ", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    assert page.inner_text("#details h2") == "layer_norm in 1.norm"
    page.keyboard.press("Tab")
    assert page.locator("#details:focus").count() == 1
    page.locator("#summary a").press("Enter")
    assert "first non-finite" in page.inner_text(".chosen:focus")


def test_on_a_narrow_page_the_details_never_hide_the_chosen_row(visit, plan):
    page = visit(plan.to_html())
    page.set_viewport_size({"width": 700, "height": 600})
    page.click("#unfold")
    page.locator(".item").first.focus()
    for keys in [["ArrowDown"] * 5] * 8 + [["End"], ["ArrowUp"] * 31]:
        for key in (*keys, "Enter"):
            page.keyboard.press(key)
        row, details, bar = (page.locator(each).bounding_box() for each in (".item:focus", "#details", "nav"))
        assert bar["y"] + bar["height"] <= row["y"] <= details["y"] - row["height"]


def test_search_marks_what_rows_show_folds_and_returns_to_the_chosen_row(visit, plan):
    page = visit(plan.to_html())
    page.fill("#search", "down")  # Each block's line of source has it, and so would all of its ops.
    assert page.locator(".op").count() == page.locator(".op mark").count() == 32
    page.locator(".group").first.click()
    assert page.locator(".op").count() == 31
    page.locator(".op").nth(27).click()
    page.fill("#search", "")
    assert 0 < page.locator(".chosen").bounding_box()["y"] < 900


def test_search_means_what_the_page_shows(visit, plan):
    page = visit(plan.to_html())
    page.fill("#search", "32.down")
    page.locator(".op").last.click()
    title, code = page.inner_text("#details h2"), page.inner_text("#details code")
    assert any("fp32" in row.reason and row.dtype != "fp32" for row in plan.rows)
    for text, wanted in {
        "fp32": lambda row: row.dtype == "fp32",
        "1.down": lambda row: row.module == "1.down",
        "up: linear": lambda row: row.module.endswith(".up"),
        title: lambda row: f"{row.op} in {row.module}" == title,
        "a weight from fp32 to bf16": lambda row: "a weight from fp32 to bf16" in row.conversions,
        code: lambda row: row.code == code,
    }.items():
        page.fill("#search", text)
        assert page.locator(".op").count() == sum(map(wanted, plan.rows)), text


def test_a_search_starts_at_its_first_result_and_outlasts_back(visit, plan):
    page = visit(plan.to_html())
    assert page.title() == "ampfx plan of Sequential: O2, bf16"
    page.click("#unfold")
    page.locator(".op").last.click()
    for button in ("#fold", "#unfold"):
        page.click(button)
        assert 0 < page.locator(".chosen").bounding_box()["y"] < 900
    page.fill("#search", "linear")
    assert page.locator(".item").first.bounding_box()["y"] > 0
    page.goto("about:blank")
    page.go_back()
    page.locator("#count", has_text=" of ").wait_for()
    assert page.locator(".op").count() == sum(row.op == "linear" for row in plan.rows)


def test_the_chart_names_its_run_and_its_bars_and_links_to_the_culprit(visit, overflow):
    page = visit(overflow.to_html())
    assert all("fp32 run" in title for title in page.locator("figure h2").all_inner_texts())
    page.locator("figure rect").first.press("Enter")
    page.locator("figure rect").first.focus()
    assert page.locator("figcaption").first.inner_text().startswith("0, fp16: ")
    page.locator("figure text.bad").click()
    assert "first non-finite" in page.inner_text(".chosen")
    largest = page.inner_text("#summary").partition("it reaches ")[2].partition(", and")[0]
    assert f"max {largest}" in page.inner_text(".chosen")
    for width in range(500, 1300, 80):
        page.set_viewport_size({"width": width, "height": 900})
        row, label = (page.locator(each).first.bounding_box() for each in (".chosen", ".chosen .tag.bad"))
        assert label["x"] + label["width"] <= row["x"] + row["width"]


def test_numbers_that_are_all_nan_are_called_that(visit):
    page = visit(ampfx.diagnose(stack(1), X * torch.nan, dtype=F16).to_html())
    assert "no finite number" in page.inner_text("#details")
    assert "error" not in page.inner_text("#details")


def test_each_cast_goes_from_one_dtype_to_another_and_the_models_own_is_told_apart(visit):
    model = Net(lambda m, x: m.b(m.norm(m.a(x))).float().exp(), a=linear(8, 8), norm=nn.RMSNorm(8), b=linear(8, 8))
    plan = ampfx.explain(ampfx.transform(model, "O2", disable_passes=["fast_norms"])[0], X)
    assert "its result from fp32 to bf16" in plan.rows[1].conversions
    page = visit(plan.to_html())
    page.locator(".op", has_text="own cast").click()
    assert "what it converts\nan input from bf16 to fp32" in page.inner_text("#details")


def _poisoned():
    model = stack(1, 1)
    model[2].up.weight.data[0, 0] = torch.nan
    return model, X, None


CAUSES = {
    "bad input": lambda: (stack(1), X * torch.nan, None),
    "bad weights": _poisoned,
    "fp32 too": lambda: (Net(lambda m, x: m.b(m.a(x).log()), a=linear(8, 8), b=linear(8, 8)), X, None),
    "forward overflow": lambda: (stack(1e6), X, None),
    "loss scale": lambda: (stack(1), X, lambda out: out.sum() * 100),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_the_first_bad_op_is_labelled_for_each_cause(visit, cause):
    model, x, loss = CAUSES[cause]()
    report = ampfx.diagnose(model, x, dtype=F16, loss=loss)
    found, page = report.first_nonfinite, visit(report.to_html())
    place = f"{found.op} in {found.module or '(model)'}"
    assert (found.cause, page.inner_text("#summary a"), page.inner_text("#details h2")) == (cause, place, place)
    assert page.locator("figure text.bad").text_content() == f"first non-finite: {place}"
    page.click("#unfold")
    assert page.locator(".op", has_text="first non-finite").count() == 1
    page.locator(".op", has_text="inherits inf or NaN").first.click()
    assert "only inherits" in page.inner_text("#details")


@pytest.mark.parametrize("capture", [True, False], ids=["graph", "scope"])
def test_a_casts_details_say_what_is_cast(visit, capture):
    page = visit(ampfx.explain(ampfx.transform(nn.Sequential(nn.Linear(8, 8, False)), capture=capture)[0], X).to_html())
    page.locator(".op").click()
    assert "an input from fp32 to bf16; a weight from fp32 to bf16" in page.inner_text("#details")


def test_a_lone_chart_has_the_size_of_one_of_two(visit, overflow):
    reports = overflow, ampfx.diagnose(stack(1), X, dtype=F16)
    assert len({visit(each.to_html()).locator("figure svg").first.bounding_box()["width"] for each in reports}) == 1


@pytest.mark.slow
@pytest.mark.processes
def test_the_page_works_inside_a_jupyter_notebook(browser, tmp_path):
    nbformat, nbclient, sign, _ = map(pytest.importorskip, ("nbformat", "nbclient", "nbformat.sign", "notebook"))
    code = "import ampfx, torch\nampfx.diagnose(torch.nn.Linear(2, 2), torch.full((1, 2), 1e6), dtype='fp16')"
    cells, kernel = [nbformat.v4.new_code_cell(code)], {"kernelspec": {"name": "python3", "display_name": "Python"}}
    # A key that is pressed in the browser before its kernel is ready is lost, so the cell runs first.
    nbformat.write(nbclient.execute(nbformat.v4.new_notebook(cells=cells, metadata=kernel)), tmp_path / "a.ipynb")
    (tmp_path / "DATA").mkdir()
    sign.NotebookNotary(data_dir=str(tmp_path / "DATA")).sign(nbformat.read(tmp_path / "a.ipynb", 4))
    folders = {f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("RUNTIME", "CONFIG", "DATA")}
    command = [sys.executable, "-m", "notebook", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | folders, stderr=subprocess.DEVNULL) as server:
        try:
            while not (found := list(tmp_path.glob("RUNTIME/jpserver-*-open.html"))) and server.poll() is None:
                time.sleep(0.2)
            address = json.loads(Path(str(found[0]).replace("-open.html", ".json")).read_text())
            page = browser.new_page(viewport={"width": 1100, "height": 1000})
            page.set_default_timeout(120_000)
            page.goto(f"{address['url']}notebooks/a.ipynb?token={address['token']}")
            page.wait_for_selector(".jp-Notebook-ExecutionIndicator[data-status=idle]", state="attached")
            report = page.frame_locator("iframe[title=ampfx]")
            report.locator("#summary a").press("Enter")
            assert "first non-finite" in report.locator(".chosen").inner_text()
            report.locator(".fix button").click()
            assert report.locator(".fix button").inner_text() == "Copied"
            page.screenshot(path=tmp_path / "notebook.png")
            page.close()
        finally:
            server.terminate()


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
