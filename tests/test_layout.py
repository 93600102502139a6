"""A package imports only those before it, and `import gradlab` stays light."""

import ast
import graphlib
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import gradlab

ROOT = Path(__file__).parents[1]
ORDER = ["backend", "kernels", "autograd", "nn", "optim", "fused", "stats", "report", "trace", "frameworks"]
ORDER += [
    "capture",
    "replay",
    "judge",
    "explain",
    "diff",
    "compare",
    "check",
    "watch",
    "repair",
    "examples",
    "ui",
]
ORDER += ["cli", "__main__"]
PARTS = sorted(it.stem for it in (ROOT / "gradlab").iterdir() if it.suffix == ".py" or any(it.glob("*.py")))
PARTS.remove("__init__")


def imports(path):
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", PARTS)
def test_a_package_imports_only_those_before_it(part):
    assert part in ORDER, "give the new package its place in ORDER"
    paths = [*ROOT.glob(f"gradlab/{part}/**/*.py"), *ROOT.glob(f"gradlab/{part}.py")]
    allowed = ORDER[: ORDER.index(part) + 1]
    if part in ("ui", "cli"):  # they come after all that the public API holds, and may use it
        allowed += ["", *(name for name in dir(gradlab) if name not in ORDER)]
    strays = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in paths
        for name in imports(path)
        if name.split(".")[0] == "gradlab" and f"{name}.".split(".")[1] not in allowed
    ]
    assert not strays


def modules_of(package):
    paths = sorted(ROOT.glob(f"gradlab/{package}/**/*.py"))
    return {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}


def test_measuring_knows_nothing_of_the_checks():
    used = {name for path in modules_of("judge/measure").values() for name in imports(path)}
    inside = {name.split(".")[2] for name in used if name.startswith("gradlab.judge.")}
    assert inside == {"measure", "thresholds"}


def test_no_test_module_imports_another():
    used = {name for path in ROOT.glob("tests/**/*.py") for name in imports(path)}
    assert not [name for name in used if name.startswith("tests.") and ".test_" in name]


@pytest.mark.parametrize(
    "package", ["kernels", "stats", "report", "trace", "capture", "replay", "judge", "compare"]
)
def test_no_import_cycle(package):
    modules = modules_of(package)
    graph = {
        module: {it for name in imports(path) for it in (name, name.rpartition(".")[0]) if it in modules}
        for module, path in modules.items()
    }
    assert any(graph.values())
    graphlib.TopologicalSorter(graph).prepare()


def test_importing_gradlab_tries_nothing_heavy():
    # A finder sees the attempt even where the package is not installed.
    code = """
import sys
class Spy:
    def find_spec(self, name, path, target=None):
        print(name)
sys.meta_path.insert(0, Spy())
import gradlab
"""
    tried = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "gradlab.nn" in tried
    assert not {"cupy", "torch", "ipywidgets", "anywidget", "plotly", "pydantic", "sklearn"} & set(tried)
