"""Write a reproducer as a pytest file."""

import io
import os
import site
import sys
import textwrap
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gradlab.backend import Config
from gradlab.backend.devices import memory_order
from gradlab.backend.dtypes import is_float, widened
from gradlab.frameworks import framework_for
from gradlab.frameworks.protocols import OpHooks
from gradlab.frameworks.randomness import Randomness
from gradlab.kernels.layout import converted
from gradlab.repair.case import Case, weighted_sum
from gradlab.repair.definitions import UNPICKLE, Definitions, UnwritableError
from gradlab.repair.source import Code, array_code, config_code, layer_codes, value_code
from gradlab.report import Finding
from gradlab.report.atomic import write_atomically

_INLINE = 64  # elements. Larger arrays go into the data file
_FILL_IN = """def fill_in(what):
    pytest.fail(f"Replace this call of fill_in by {what}.")"""


def write_test(path: Path, case: Case, finding: Finding) -> Path:
    if path.suffix != ".py":
        raise ValueError(
            f"A reproducer is a pytest file, so {path.name!r} should end in .py, as 'test_repro.py' does."
        )
    writer = _Writer(case, finding, path.resolve().parent)
    # Building layers to try them draws initial weights.
    framework = framework_for(case.layer)
    with Randomness(framework, "cpu", []).seeded(0), framework.watching(OpHooks(private_draws=True)):
        text = writer.text()
    if writer.data:
        buffer = io.BytesIO()
        np.savez_compressed(buffer, allow_pickle=False, **writer.data)
        write_atomically(path.with_suffix(".npz"), buffer.getvalue())
    write_atomically(path, text.encode())
    return path


def _own_folder(module: str) -> Path | None:
    """Where a module of the user's own is imported from. An installed one needs no such help."""
    top = sys.modules.get(module.partition(".")[0])
    if top is None or top.__name__ == "gradlab" or top.__spec__ is None:
        return None
    place = next(iter(getattr(top, "__path__", ())), None) or getattr(top, "__file__", None)
    installed = sys.prefix, sys.base_prefix, site.getusersitepackages()
    return Path(place).resolve().parent if place and not place.startswith(installed) else None


class _Writer:
    def __init__(self, case: Case, finding: Finding, folder: Path) -> None:
        self.case, self.finding, self.folder = case, finding, folder
        self.definitions = Definitions()
        self.data: dict[str, np.ndarray] = {}
        self.modules: set[str] = set()

    def text(self) -> str:
        case = self.case
        body = self._layer("layer", case.layer)
        inputs = case.inputs[0] if isinstance(case.inputs, tuple) and len(case.inputs) == 1 else case.inputs
        body.append(f"inputs = {self._value(inputs)}")
        if case.framework == "torch" and not hasattr(case.layer, "_modules"):
            self.modules.add("torch")
            body.append("inputs = torch.utils.data.default_convert(inputs)")
        options = {"on": config_code(case.on)}
        if case.against != Config("cpu", "float64"):
            options["against"] = config_code(case.against)
        if case.loss is weighted_sum:
            options["loss"] = "lambda output, gradient: (output * gradient).sum()"
        elif case.loss is not None:
            options["loss"] = self._value(case.loss)
        if case.target is not None:
            body.append(f"target = {self._value(case.target)}")
            options["target"] = "target"
        if case.reference is not None:
            body += self._layer("reference", case.reference)
            options["reference_model"] = "reference"
        if case.seed:
            options["seed"] = str(case.seed)
        body.append(
            f"gl.assert_close(layer, inputs, {', '.join(f'{key}={code}' for key, code in options.items())})"
        )
        if self.data:
            body.insert(0, 'data = np.load(Path(__file__).with_suffix(".npz"))')
        pickles = self.definitions.pickles
        self.data |= {name: np.frombuffer(pickle, np.uint8) for name, pickle in pickles.items()}

        heading = f"{self.finding.place}, {self.finding.phase}: {self.finding.cause}. {self.finding.evidence}"
        printable = "".join(character if character.isprintable() else " " for character in heading)
        lines = [
            "# A fault that gradlab found, cut down.",
            *(f"# {line}" for line in textwrap.wrap(printable, 100)),
            "",
        ]
        helpers = [_FILL_IN] * ("pytest" in self.modules) + [UNPICKLE] * bool(pickles)
        test = f"def test_{self.finding.cause}():\n" + textwrap.indent("\n".join(body), "    ")
        parts = ["\n".join(lines + self._imports()), *helpers, *self.definitions.statements, test]
        return "\n\n\n".join(parts) + "\n"

    def _imports(self) -> list[str]:
        modules = sorted({"numpy as np", "gradlab as gl", *self.modules, *self.definitions.modules})
        homes = [*(module.partition(" ")[0] for module in modules), *self.definitions.homes]
        folders = sorted({os.path.relpath(it, self.folder) for it in map(_own_folder, homes) if it})
        lines = ["import sys"] * bool(folders) + ["from pathlib import Path", ""] * bool(self.data or folders)
        lines += [f"sys.path.append(str(Path(__file__).parent / {folder!r}))" for folder in folders]
        return lines + [""] * bool(folders) + [f"import {module}" for module in modules]

    def _use(self, make: Callable[[], Code | None], value: Any, what: str) -> str:
        """Code that builds it; or else it is pickled."""
        try:
            code = make() or self.definitions.pickled(value)
        except UnwritableError as error:
            self.modules.add("pytest")
            return f"fill_in({f'{what}: {error}'!r})"
        self.modules |= code.modules
        return code.text

    def _layer(self, variable: str, layer: Any) -> list[str]:
        def shows_the_fault(code: Code) -> bool:
            built = code.value
            if hasattr(layer, "_modules"):
                built.load_state_dict(layer.state_dict())
                built.train(layer.training)
            return replace(self.case, **{variable: built}).finding() is not None

        framework = framework_for(layer)
        state = layer.state_dict() if hasattr(layer, "_modules") else {}
        kind = getattr(layer, "__name__", type(layer).__name__)
        codes = filter(shows_the_fault, layer_codes(layer, self.definitions))
        lines = [f"{variable} = {self._use(lambda: next(codes, None), layer, f'your {kind}')}"]
        if state:
            for name, value in state.items():
                array = (
                    framework.array(value) if isinstance(value, framework.tensor_type) else np.asarray(value)
                )
                dtype = widened(array.dtype) if is_float(array.dtype) else None
                self.data[f"{variable}.{name}"] = converted(array, "cpu", dtype)
            wrap = "torch.tensor({})" if framework.name == "torch" else "{}"
            self.modules |= {"torch"} if framework.name == "torch" else set()
            entry = wrap.format(f'data["{variable}." + name]')
            lines.append(f"{variable}.load_state_dict({{name: {entry} for name in {variable}.state_dict()}})")
        return lines + [f"{variable}.eval()"] * (not getattr(layer, "training", True))

    def _value(self, value: Any) -> str:
        if isinstance(value, tuple | list):
            items = ", ".join(map(self._value, value))
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key!r}: {self._value(item)}" for key, item in value.items()) + "}"
        if not isinstance(value, np.ndarray):
            return self._use(lambda: value_code(value, self.definitions), value, f"a {type(value).__name__}")
        # Written in memory order and then transposed, because the fault may depend on the layout.
        order = list(range(value.ndim)) if value.flags.c_contiguous else memory_order(value)
        stored = value.transpose(order).copy()
        if stored.size <= _INLINE:
            code = array_code(stored)
        else:
            code = f'data["array{len(self.data)}"]'
            self.data[f"array{len(self.data)}"] = stored
        return code if value.flags.c_contiguous else f"{code}.transpose({np.argsort(order).tolist()})"
