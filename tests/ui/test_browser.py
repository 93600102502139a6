"""The Lab in real JupyterLab, by mouse and keyboard. Most tests share one notebook, to save its start."""

import re
import shutil

import pytest
from playwright.sync_api import expect

import gradlab as gl
from gradlab.backend.devices import why_no_gpu
from gradlab.ui.state import sharing
from tests.ui.jupyter import jupyterlab
from tests.ui.walkthrough import build_groupnorm_network

pytestmark = pytest.mark.browser

PRELUDE = """
import threading
import numpy as np
import gradlab as gl
from gradlab import nn
from gradlab.examples.faulty_layers import HandRMSNorm
x = np.random.default_rng(0).normal(0, 400, (4, 8)).astype("float32")
broken = nn.Chain(nn.ReLU(), HandRMSNorm(), nn.Linear(8, 3))
"""
BROKEN = "lab = gl.Lab(broken, x, on='cpu/float16'); lab"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not shutil.which("chromium"):
        pytest.skip("The browser tests need `chromium` on the PATH.")
    with jupyterlab(tmp_path_factory.mktemp("jupyter")) as server:
        yield server


@pytest.fixture(scope="module")
def shared_notebook(server):
    with server.notebook() as notebook:
        notebook.python(PRELUDE)
        yield notebook


@pytest.fixture
def notebook(shared_notebook):
    shared_notebook.errors.clear()
    yield shared_notebook
    assert not shared_notebook.errors
    shared_notebook.python("lab.close()")


def test_the_groupnorm_network_is_assembled_toggled_and_stepped_by_clicking(notebook):
    lab = notebook.show("lab = gl.Lab('only_rounding'); lab")
    build_groupnorm_network(lab)
    assert (
        notebook.python("print(repr(lab.model) == repr(gl.examples.load('groupnorm_cnn').model))") == "True"
    )
    lab.toggle("f32")
    before = [lab.plotted(plot, "inherited") for plot in ("forward", "backward")]
    lab.toggle("f16")
    expect(lab.verdict).to_contain_text("No fault")
    expect(lab.root.locator(".gl-legend").last).to_contain_text("before: cpu/float32")
    for plot, heights in zip(("forward", "backward"), before, strict=True):
        assert lab.plotted(plot, "inherited")[3] > heights[3] + 2  # powers of ten
    lab.click("⇤")
    for _ in range(8):
        lab.click("Next ▸")
    expect(lab.inspector).to_contain_text("lossforward")
    for _ in range(9):
        lab.click("Next ▸")
    expect(lab.position).to_have_text("backward 9 of 9")
    expect(lab.inspector).to_contain_text("0 Conv2d")


def test_an_invalid_edit_is_explained_at_its_row_and_undone(notebook):
    lab = notebook.show(BROKEN)
    lab.select("2")
    lab.edit("in_features", "9")
    expect(lab.row("2").locator(".gl-problem")).to_contain_text("9")
    expect(lab.verdict).to_contain_text("does not run yet")
    lab.click("Undo")
    expect(lab.root.locator(".gl-problem")).to_have_count(0)
    expect(lab.root.locator("[name=in_features]")).to_have_value("")
    lab.click("Move up")
    expect(lab.row("1")).to_contain_text("Linear")
    lab.add("Residual")
    lab.add("HandRMSNorm", "Add inside")
    expect(lab.row("2.0")).to_contain_text("4×3")
    lab.select("2")
    lab.click("Remove")
    expect(lab.rows).to_have_count(3)


def test_toggles_the_overview_and_one_layers_dtype(notebook):
    lab = notebook.show(BROKEN)
    if reason := why_no_gpu():
        expect(lab.button("GPU", ".gl-on")).to_be_disabled()
        lab.root.get_by_text("No GPU here").click()
        expect(lab.root.locator(".gl-no-gpu")).to_contain_text(reason, use_inner_text=True)
    lab.click("Overview")
    cells = lab.root.locator(".gl-overview button")
    for index, text in enumerate(["no fault", "no fault", "overflow in layer 1", "no fault"]):
        expect(cells.nth(index)).to_contain_text(text)
    cells.nth(3).click()
    expect(lab.inspector).to_contain_text("1 HandRMSNormforward, in bfloat16")
    lab.toggle("f32", "against")
    lab.toggle("f16")
    lab.edit("run in", "float32")
    expect(lab.verdict).to_contain_text("No fault")
    assert (
        notebook.python("print(lab.report.against, lab.report.on.layers)") == "cpu/float32 {'1': 'float32'}"
    )


def test_stepping_by_key_and_by_plot_and_training(notebook):
    lab = notebook.show(
        "lab = gl.Lab(broken, x, on='cpu/float16', loss=nn.mse_loss, target=x[:, :3] / 400); lab"
    )
    expect(lab.position).to_have_text("forward 2 of 4")
    lab.select("0")
    keys = [("ArrowDown", "forward 2 of 4"), ("End", "backward 4 of 4"), ("ArrowLeft", "backward 3 of 4")]
    keys += [
        ("n", "forward 2 of 4"),
        ("i", "forward 2 of 4, operation 1 of 5"),
        ("ArrowRight", "forward 2 of 4, operation 2 of 5"),
    ]
    for key, position in [*keys, ("o", "forward 2 of 4"), ("Home", "forward 1 of 4")]:
        notebook.page.keyboard.press(key)
        expect(lab.position).to_have_text(position)
    lab.click("Next ▸")  # the keys work from a button too
    expect(lab.position).to_have_text("forward 2 of 4")
    for _ in range(5):
        notebook.page.keyboard.press("ArrowRight")
    expect(lab.position).to_have_text("backward 3 of 4")
    notebook.page.keyboard.press("Escape")
    expect(notebook.page.locator(".jp-Cell")).to_be_focused()

    lab.click_plot("backward", 2)
    expect(lab.inspector).to_contain_text("2 Linearbackward")
    assert notebook.python("print(lab.step.layer, sorted(lab.tensors()))") == "2 ['bias', 'input', 'weight']"
    lab.click("Train")
    lab.set("Steps", 7)
    lab.click("Train tested and reference")
    expect(lab.root.locator(".gl-train")).to_contain_text("Finished 7 steps")
    assert len(lab.settle().plotted("backward", "weights")) == 7


def test_a_fault_is_inspected_and_mended(notebook):
    lab = notebook.show(BROKEN)
    expect(lab.verdict).to_contain_text(re.compile(r"Layer 1 .*overflow.*x \* x reached"))
    expect(lab.inspector.locator(".gl-guilty")).to_contain_text("x * x")
    expect(lab.inspector.locator(".gl-worst tbody tr")).to_have_count(5)
    expect(lab.inspector.locator(".gl-histogram")).to_contain_text("Inf")
    lab.set("Rows", "↕ axis 1")
    notebook.page.wait_for_function("document.querySelector('.gl-map').data[0].z.length === 8")
    lab.click("Size")
    expect(lab.root.locator(".gl-plot.gl-forward")).to_contain_text("Root mean square")
    lab.click("Save a minimal test")
    expect(lab.notice).to_contain_text("test_repro.py")
    for fix in ("Run it in float32", "Plan precision"):
        lab.click(fix)
        expect(lab.verdict).to_contain_text("No fault")
        expect(lab.row("1")).to_contain_text("f32")
        lab.click("Undo")


def test_what_is_shared_opens_again(notebook):
    lab = notebook.show(BROKEN)
    lab.click("Share")
    lab.root.get_by_label("Save as").fill("bug")
    files = ["bug.gradlab", "bug_2.gradlab", "bug.html", "bug.json", "bug.md", "bug.chain.json"]
    for what, name in zip(["report", "report", "html", "json", "markdown", "chain"], files, strict=True):
        lab.set("Format", sharing._FORMATS[what])
        lab.root.get_by_label("Save as").press("Enter")
        expect(lab.notice).to_contain_text(name)
        assert (notebook.folder / name).stat().st_size
    assert gl.load(notebook.folder / "bug.gradlab").culprit.layer == "1"
    lab.click("Python code")
    expect(lab.notice).to_contain_text("nn.Linear(8, 3)")
    assert "Layer 1, forward: overflow" in notebook.python(lab.notice.locator("pre").inner_text())

    lab.click("Copy")
    expect(lab.button("Copied")).to_be_visible()

    lab.set("File", "bug.md")
    expect(lab.notice).to_contain_text("Cannot open bug.md")
    lab.set("Open", "bug.gradlab")
    expect(lab.root.locator(".gl-saved")).to_contain_text("A saved report")
    expect(lab.button("f32", ".gl-on")).to_be_disabled()
    expect(lab.inspector.locator(".gl-guilty")).to_contain_text("x * x")
    lab.set("Model", "Your model")
    expect(lab.button("Run it in float32")).to_be_visible()


def test_a_large_tree_opens_at_the_culprit_and_folds_and_is_searched(notebook):
    lab = notebook.show(
        "last = lambda i: HandRMSNorm() if i == 23 else nn.ReLU()\n"
        "blocks = [nn.Chain({'a': nn.ReLU(), '<b>b': last(i)}) for i in range(30)]\n"
        "lab = gl.Lab(gl.compare(nn.Chain(blocks), x, on='cpu/float16')); lab"
    )
    expect(lab.rows).to_have_count(32)
    expect(lab.row("23.<b>b")).to_be_in_viewport()
    expect(lab.row("23.<b>b")).to_contain_text("<b>b")
    lab.row("23").locator(".gl-fold").click()
    expect(lab.rows).to_have_count(30)
    expect(lab.row("23").locator(".gl-below")).to_be_visible()
    lab.click("Go to it")
    expect(lab.rows).to_have_count(32)
    lab.select("22")
    expect(lab.inspector).to_contain_text("only passes values along")
    lab.set("Search layers", "rmsnorm")
    expect(lab.rows).to_have_count(2)
    expect(lab.inspector).to_contain_text("HandRMSNormforward")


def test_a_long_run_shows_progress_and_is_cancelled(notebook):
    notebook.run("gate = threading.Event()\nlab = gl.Lab(nn.Chain(lambda x: gate.wait(90) * x), x); lab")
    lab = notebook.lab()
    expect(lab.root.locator("progress")).to_be_visible()
    lab.click("Cancel")
    expect(lab.button("Cancel")).to_be_hidden()
    notebook.python("gate.set()")
    expect(lab.verdict).to_contain_text("Cancelled")
    lab.click("Run again")
    expect(lab.verdict).to_contain_text("No fault")


def test_double_clicks_refused_values_and_the_model_menu(notebook):
    lab = notebook.show("lab = gl.Lab(nn.Chain(nn.ReLU(), nn.Tanh(), nn.ELU(), nn.GELU()), x); lab")
    lab.select("0")
    lab.button("Move down").dblclick()
    expect(lab.row("2")).to_contain_text("ReLU")
    lab.button("Remove").dblclick(delay=150)
    lab.click("Setup")
    lab.set("Seed", -1)
    expect(lab.notice).to_contain_text("seed")
    expect(lab.root.get_by_label("Seed")).to_have_value("0")
    expect(lab.rows).to_have_count(3)

    lab.root.get_by_label("Model").focus()
    lab.set("Model", "rmsnorm_overflow")
    expect(lab.settle().verdict).to_contain_text("overflow")
    for key, phase in (("End", "backward"), ("n", "forward"), ("ArrowRight", "backward")):
        notebook.page.keyboard.press(key)  # the menu still has the focus
        expect(lab.position).to_contain_text(phase)
    expect(lab.root.get_by_label("Model")).to_have_value("rmsnorm_overflow")
    lab.click("Run it in float32")
    expect(lab.verdict).to_contain_text("No fault")
    notebook.page.keyboard.press("End")  # the button that had the focus is gone
    expect(lab.position).to_contain_text("backward")
    lab.set("Model", "rmsnorm_overflow")
    expect(lab.verdict).to_contain_text("overflow")
    lab.set("Model", "rmsnorm_overflow, changed")
    expect(lab.verdict).to_contain_text("No fault")
    lab.set("Model", "Your model")
    expect(lab.rows).to_have_count(3)
    lab.click("Undo")
    expect(lab.rows).to_have_count(4)


def test_shift_enter_runs_the_cell_and_moves_on(notebook):
    lab = notebook.show("runs = globals().get('runs', 0) + 1\n" + BROKEN)
    lab.click("Next ▸")
    notebook.page.keyboard.press("Shift+Enter")
    expect(notebook.page.locator(".jp-Cell")).to_have_count(2)
    assert notebook.python("print(runs)") == "2"
    notebook.command("notebook:delete-cell")


def test_a_cancelled_overview_can_be_taken_up_again(notebook):
    notebook.python("gate = threading.Event()\nslow = lambda x: (x.dtype != 'float16' or gate.wait(90)) * x")
    lab = notebook.show("lab = gl.Lab(nn.Chain(slow), x); lab")
    lab.click("Overview")
    cell = lab.root.locator(".gl-overview button").nth(2)
    lab.click("Cancel")
    expect(cell).to_contain_text("not run")
    notebook.python("gate.set()")
    cell.click()
    expect(cell).to_contain_text("no fault")


def test_the_dark_theme_and_a_narrow_window(notebook):
    lab, page = notebook.show(BROKEN), notebook.page
    tick = lab.root.locator(".gl-plot.gl-forward .ytick text").first
    try:
        notebook.command("apputils:change-theme", theme="JupyterLab Dark")
        expect(tick).to_have_css("fill", re.compile(r"rgb\(2\d\d, 2\d\d, 2\d\d\)"))
        page.set_viewport_size({"width": 560, "height": 1100})
        page.wait_for_function(
            """() => {
                const edge = document.querySelector('.gl-lab').getBoundingClientRect().right;
                const parts = [...document.querySelectorAll('.gl-lab :is(button, select, .main-svg)')];
                return edge < 560 && parts.every((part) => part.getBoundingClientRect().right <= edge + 1);
            }"""
        )
        assert lab.root.locator(".gl-plot.gl-forward .main-svg").first.bounding_box()["width"] > 300
    finally:
        page.set_viewport_size({"width": 1300, "height": 1100})
        notebook.command("apputils:change-theme", theme="JupyterLab Light")
    expect(tick).not_to_have_css("fill", re.compile(r"rgb\(2\d\d, 2\d\d, 2\d\d\)"))


def test_two_labs_keep_apart_and_outlast_a_reload(notebook):
    notebook.run("other = gl.Lab('naive_mish'); display(other)\n" + BROKEN)
    first, second = notebook.lab(0).settle(), notebook.lab(1).settle()
    second.toggle("bf16")
    second.click("Next ▸")
    expect(second.position).to_have_text("forward 3 of 3")
    heights = second.plotted("forward", "own")
    notebook.reload()
    expect(first.settle().verdict).to_contain_text("backward: overflow")
    expect(second.settle().verdict).to_contain_text("No fault")
    assert second.plotted("forward", "own") == heights
    second.click("Next ▸")
    expect(second.position).to_have_text("backward 1 of 3")
    expect(first.position).to_have_text("backward 1 of 1")


def test_a_saved_notebook_shows_the_latest_verdict_with_no_kernel(notebook):
    lab, still = notebook.show(BROKEN), notebook.page.locator(".gradlab-report")
    lab.toggle("bf16")
    expect(still).to_contain_text("bfloat16")
    expect(still).to_be_hidden()
    notebook.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    notebook.reload()
    expect(still.locator("img")).to_be_visible()
    expect(still).to_contain_text("No fault")
    expect(notebook.page.get_by_text("model not found")).to_be_attached()
    expect(notebook.page.get_by_text("model not found")).to_be_hidden()
    notebook.python(PRELUDE + "lab = gl.Lab(inputs=x)")


def test_in_notebook_7(server):
    with server.notebook(app="notebook") as notebook:
        lab = notebook.show(PRELUDE + BROKEN)
        expect(lab.verdict).to_contain_text("overflow")
        lab.click("Run it in float32")
        expect(lab.verdict).to_contain_text("No fault")
        notebook.page.keyboard.press("End")
        expect(lab.position).to_have_text("backward 3 of 3")
        notebook.reload()
        expect(lab.settle().position).to_have_text("backward 3 of 3")
        assert lab.plotted("forward", "own") and not notebook.errors


def test_the_flow_view_shows_where_a_leak_enters(notebook):
    lab = notebook.show("lab = gl.Lab('mask_off_by_one'); lab")
    leaks = lab.root.locator(".gl-flow-cells .gl-leaks")
    expect(lab.verdict).to_contain_text("future leak")
    expect(leaks).to_have_count(11)
    lab.select("1")
    expect(lab.root.locator(".gl-flow")).to_contain_text("No leak between positions")
    expect(leaks).to_have_count(0)
    lab.click("not causal")
    expect(lab.verdict).to_contain_text("No fault")
    lab.click("Undo")
    expect(lab.verdict).to_contain_text("future leak")
    expect(leaks).to_have_count(11)


def test_shift_enter_in_a_field_commits_it_and_a_rerun_keeps_the_chain(notebook):
    lab = notebook.show(BROKEN)
    lab.select("2")
    field = lab.root.locator("[name=out_features]")
    field.fill("5")
    field.press("Shift+Enter")
    expect(lab.row("2")).to_contain_text("4×5")
    expect(notebook.page.locator(".jp-Cell")).to_have_count(1)
    notebook.python("earlier = lab")
    lab = notebook.show(BROKEN)
    expect(lab.notice).to_contain_text("earlier Labs")
    lab.set("Model", lab.root.locator("option", has_text="Earlier Lab").last.inner_text())
    expect(lab.row("2")).to_contain_text("4×5")
    notebook.python("earlier.close()")


def test_a_page_that_is_busy_while_the_widgets_load(server):
    with server.notebook() as notebook:  # a new page, which has yet to fetch plotly
        notebook.python(PRELUDE)
        notebook.page.evaluate(
            """() => {
                const create = URL.createObjectURL;
                let left = 4;  // one for each script
                URL.createObjectURL = (blob) => {
                    for (const end = performance.now() + 2100 * (left-- > 0); performance.now() < end; );
                    return create(blob);
                };
            }"""
        )
        lab = notebook.show(BROKEN)
        expect(lab.rows).to_have_count(3)
        expect(lab.inspector).to_contain_text("overflow")
        assert lab.plotted("forward", "own")
        lab.toggle("f32")
        expect(lab.inspector).not_to_contain_text("overflow")


def test_a_long_training_stops_when_it_is_cancelled(notebook):
    lab = notebook.show("lab = gl.Lab(broken, x, loss=nn.mse_loss, target=x[:, :3] / 400); lab")
    result = lab.root.locator(".gl-result")
    lab.click("Train")
    lab.set("Steps", 10_000)
    lab.click("Train tested and reference")
    expect(result).to_contain_text(re.compile(r"Training: [\d,]{3}"))
    lab.click("Look inside")
    expect(lab.position).to_contain_text("operation 1")
    assert lab.root.locator(".gl-busy").bounding_box()["y"] < lab.verdict.bounding_box()["y"]
    lab.click("Cancel")
    expect(result).to_contain_text("Stopped after")
    assert len(lab.plotted("forward", "tested")) <= 301


WATCHED = """
lab = gl.Lab(inputs=x)
model = nn.Chain(nn.Linear(8, 8), lambda x: (1 + x.exp()).log(), nn.Linear(8, 1))
optimizer = gl.optim.SGD(model.parameters(), lr=0.01)
try:
    with gl.watch(model, optimizer, every=5) as watch:
        display(gl.plot_watch(watch))
        for step in range(600):
            optimizer.zero_grad()
            (model(gl.tensor(x / (1 if step == 509 else 400))) ** 2).mean().backward()
            optimizer.step()
except gl.TrainingFault:
    pass
"""


def test_the_watchs_plot_marks_the_fault_and_outlasts_its_kernel(notebook):
    notebook.run(WATCHED)
    page, root = notebook.page, notebook.page.locator(".gl-timeline")
    expect(root.locator(".gl-verdict")).to_contain_text("Training step 509")
    layers = root.locator(".gl-by-layer")
    expect(layers.locator(".yaxislayer-above .ytick text")).to_have_count(3)
    assert (
        layers.evaluate("node => node.layout.shapes[0].x0") == 509 and layers.bounding_box()["width"] > 1000
    )
    root.get_by_role("button", name="Update / weight").click()
    expect(layers.locator(".yaxislayer-above .ytick text")).to_have_count(2)
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    notebook.reload()
    expect(page.get_by_alt_text("The training run")).to_be_visible()
    expect(page.get_by_text("model not found")).to_be_hidden()
    notebook.python(PRELUDE + "lab = gl.Lab(inputs=x)")
