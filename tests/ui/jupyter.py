"""Real JupyterLab and Notebook 7 in headless Chromium, for the browser tests and the benchmark."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

PATIENCE = 60  # seconds; only a failure ever waits this long
_SETTINGS = {
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/notebook-extension:tracker": {"windowingMode": "none"},
    "@jupyterlab/docmanager-extension:plugin": {"autosave": False},
}
_KERNEL_READY = """() => {
    const kernel = window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel;
    return kernel?.connectionStatus === "connected" && kernel.status === "idle";
}"""
_EXECUTE = """async (code) => {
    const future = jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestExecute({ code });
    let printed = "";
    future.onIOPub = ({ content }) => { if (content.name === "stdout") printed += content.text; };
    const { content } = await future.done;
    if (content.status !== "ok") throw new Error(content.traceback.join("\\n"));
    return printed;
}"""


@contextmanager
def jupyterlab(folder):
    """A server of its own on this machine, with its settings and notebooks in `folder`, and a browser."""
    folder = Path(folder)
    for plugin, values in _SETTINGS.items():
        path = folder / "settings" / f"{plugin.replace(':', '/')}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    (folder / "notebooks").mkdir()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    token = secrets.token_hex(16)
    places = {
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "IPYTHONDIR": "ipython",
    }
    environment = os.environ | {name: str(folder / place) for name, place in places.items()}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += [f"--port={port}", "--ServerApp.port_retries=0", "--LabApp.expose_app_in_browser=True"]
    command += ["--LabApp.extension_manager=readonly", "--JupyterNotebookApp.expose_app_in_browser=True"]
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(
            command,
            cwd=folder / "notebooks",
            env=environment | {"JUPYTER_TOKEN": token},
            stdout=log,
            stderr=log,
        )
    try:
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            server = Server(folder, f"http://127.0.0.1:{port}", token, browser)
            server.wait_until_up(process)
            expect.set_options(timeout=PATIENCE * 1000)
            yield server
            browser.close()
    finally:
        process.terminate()
        process.wait(PATIENCE)


class Server:
    def __init__(self, folder, url, token, browser):
        self.folder, self._url, self._token, self._browser = folder, url, token, browser

    def wait_until_up(self, process):
        deadline = time.monotonic() + PATIENCE
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while process.poll() is None and time.monotonic() < deadline:
            try:
                direct.open(f"{self._url}/api/status?token={self._token}", timeout=5).close()
                return
            except OSError:
                time.sleep(0.2)
        raise RuntimeError(f"JupyterLab did not start:\n{(self.folder / 'server.log').read_text()}")

    @contextmanager
    def notebook(self, width=1300, height=1100, scale=1, app="lab"):
        """An empty notebook with a new kernel, in JupyterLab or, as the app "notebook", in Notebook 7."""
        name = f"lab-{secrets.token_hex(4)}"
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
        content = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()], metadata=kernel)
        nbformat.write(content, self.folder / "notebooks" / f"{name}.ipynb")
        page = self._browser.new_page(viewport={"width": width, "height": height}, device_scale_factor=scale)
        page.set_default_timeout(PATIENCE * 1000)
        notebook = Notebook(page, self.folder / "notebooks")
        try:
            route = f"lab/workspaces/{name}/tree" if app == "lab" else "notebooks"
            page.goto(f"{self._url}/{route}/{name}.ipynb?token={self._token}")
            page.wait_for_function(_KERNEL_READY)
            page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")
            yield notebook
            page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        finally:
            page.close()


class Notebook:
    def __init__(self, page, folder):
        self.page, self.folder = page, folder
        self.errors = []  # what the Lab's own scripts threw
        page.on("pageerror", lambda error: "blob:" in (error.stack or "") and self.errors.append(error.stack))

    def command(self, name, **arguments):
        self.page.evaluate(
            "([name, args]) => jupyterapp.commands.execute(name, args).then(() => {})", [name, arguments]
        )

    def python(self, code):
        """Run code in the kernel, outside any cell, and return what it prints."""
        return self.page.evaluate(_EXECUTE, code).strip()

    def type(self, code):
        """Replace the notebook's one cell."""
        self.command("notebook:clear-all-cell-outputs")
        script = "code => jupyterapp.shell.currentWidget.model.cells.get(0).sharedModel.setSource(code)"
        self.page.evaluate(script, code)

    def run(self, code):
        self.type(code)
        self.command("notebook:run-all-cells")
        failures = self.page.locator(
            '[data-mime-type="application/vnd.jupyter.stderr"]', has_text="Traceback"
        )
        assert not failures.count(), failures.first.inner_text()

    def show(self, code):
        self.run(code)
        return self.lab().settle()

    def lab(self, index=0):
        return LabOnPage(self.page, self.page.locator(".gl-lab").nth(index))

    def reload(self):
        self.command("docmanager:save")
        self.page.reload()
        self.page.wait_for_function(_KERNEL_READY)


class LabOnPage:
    """A Lab, as its user handles it."""

    def __init__(self, page, root):
        self.page, self.root = page, root
        self.verdict, self.notice = root.locator(".gl-verdict"), root.locator(".gl-notice")
        self.position, self.inspector = root.locator(".gl-position"), root.locator(".gl-inspector")
        self.rows = root.locator(".gl-row:visible")

    def settle(self):
        expect(self.root.locator(".gl-plots .gl-plot-head b").first).not_to_be_empty()
        expect(self.root).not_to_contain_class("gl-working")
        self.page.evaluate("new Promise((done) => setTimeout(done))")  # the views draw one tick later
        return self

    def button(self, label, within=""):
        return (self.root.locator(within) if within else self.root).get_by_role(
            "button", name=label, exact=True
        )

    def click(self, label, within=""):
        self.button(label, within).click()

    def toggle(self, label, side="on"):
        self.click(label, f".gl-{side}")
        expect(self.button(label, f".gl-{side}")).to_contain_class("gl-chosen")
        self.settle()

    def row(self, name):
        return self.root.locator(f'.gl-row[data-name="{name}"]')

    def select(self, name):
        self.row(name).locator(".gl-name").click()
        expect(self.row(name)).to_contain_class("gl-selected")

    def set(self, label, value):
        """A field of the toolbar or of a drawer."""
        self._enter(self.root.get_by_label(label, exact=True).locator("visible=true"), value)

    def edit(self, argument, value):
        """A field of the selected layer's form."""
        self._enter(self.root.locator(f'.gl-form [name="{argument}"]'), value)

    def _enter(self, field, value):
        if field.evaluate("node => node.tagName") == "SELECT":
            field.select_option(label=value)
        else:
            field.fill(str(value))
            field.press("Enter")

    def add(self, kind, button="Add", **arguments):
        count = self.rows.count()
        self.set("Layer to add", kind)
        self.click(button)
        expect(self.rows).not_to_have_count(count)
        expect(self.root.locator(".gl-form-head b")).to_contain_text(kind)
        for argument, value in arguments.items():
            self.edit(argument, value)

    def plotted(self, plot, name):
        """The heights of the first trace of this name in the "forward" or "backward" plot."""
        script = "(node, name) => node.data.find((trace) => trace.name === name).y"
        return self.root.locator(f".gl-plot.gl-{plot}").evaluate(script, name)

    def click_plot(self, plot, column):
        figure = self.root.locator(f".gl-plot.gl-{plot}")
        start, end = figure.evaluate("node => node.layout.xaxis.range")
        area = figure.locator(".nsewdrag")
        box = area.bounding_box()
        place = {"x": box["width"] * (column - start) / (end - start), "y": box["height"] / 2}
        area.hover(position=place)
        expect(figure.locator(".hovertext")).to_be_visible()
        area.click(position=place)
