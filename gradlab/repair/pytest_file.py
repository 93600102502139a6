"""Write a reproducer as a pytest file."""

import io
import itertools
import os
import site
import sys
import textwrap
import zipfile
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
from gradlab.repair.case import Case, Result, weighted_sum
from gradlab.repair.definitions import UNPICKLE, Definitions, UnwritableError
from gradlab.repair.pruning import Key, Part, Pruner, unneeded
from gradlab.repair.source import Code, array_code, config_code, layer_codes, value_code
from gradlab.report import Finding
from gradlab.report.atomic import require_writable, write_atomically

_INLINE = 64  # elements. Larger arrays go into the data file
_MOST_NAMES = 12  # of the values that were left out
_FILL_IN = """def fill_in(what):
    pytest.fail(f"Replace this call of fill_in with {what}.")"""


def write_test(path: Path, case: Case, finding: Finding) -> str:
    """Write the test and its data file, and describe what they hold."""
    if path.suffix != ".py":
        raise ValueError(
            f"A reproducer is a pytest file, so its name must end in .py, such as 'test_repro.py'. "
            f"Got {path.name!r}."
        )
    require_writable(path)
    # Building layers to try them draws initial weights.
    framework = framework_for(case.layer)
    with Randomness(framework, "cpu", []).seeded(0), framework.watching(OpHooks(private_draws=True)):
        writer = _smallest_writer(case)
    # The archive's comment marks it as this test's own, so that a later save may replace it.
    mark = b"gradlab data for " + os.fsencode(path.name)
    suffixes = itertools.chain([".npz"], (f".{number}.npz" for number in itertools.count(2)))
    suffix = next(suffix for suffix in suffixes if _is_free(path.with_suffix(suffix), mark))
    saved = f"Saved {path}."
    if writer.data:
        buffer = io.BytesIO()
        np.savez_compressed(buffer, allow_pickle=False, **writer.data)
        with zipfile.ZipFile(buffer, "a") as archive:
            archive.comment = mark
        saved = f"Saved {path} and {write_atomically(path.with_suffix(suffix), buffer.getvalue())}."
    write_atomically(path, writer.text(finding, path.resolve().parent, suffix).encode())
    return "\n".join([saved, *writer.contents()])


def _is_free(path: Path, mark: bytes) -> bool:
    if not os.path.lexists(path):
        return True
    if not path.is_file():
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment == mark
    except (OSError, zipfile.BadZipFile):
        return False


def _smallest_writer(case: Case) -> "_Writer":
    """Leave out every value without which the test has the same finding and the same reference outputs."""
    whole = _Writer(case, frozenset())
    if not (parts := whole.pruner.parts):
        return whole
    if (expected := whole.try_out()) is None:
        # Nothing shows which values are needed, and any text could be a secret.
        return _Writer(case, frozenset(key for key, part in parts.items() if part.is_text), verified=False)

    def same_without(removed: frozenset[Key]) -> dict[Key, Part] | None:
        try:
            writer = _Writer(case, removed)
        except Exception:  # the user's code needs a removed value
            return None
        # A constructor call must not turn into a pickle, in which a fixed constructor has no effect.
        if writer.pickled <= whole.pickled and (result := writer.try_out()) and _agree(result, expected):
            return writer.pruner.parts
        return None

    return _Writer(case, unneeded(parts, same_without))


def _agree(a: Result, b: Result) -> bool:
    return (a.causes, a.outputs.keys()) == (b.causes, b.outputs.keys()) and all(
        array.shape == b.outputs[name].shape
        and np.allclose(array, b.outputs[name], rtol=1e-12, atol=0, equal_nan=True)
        for name, array in a.outputs.items()
    )


def _own_folder(module: str) -> Path | None:
    """Where a module of the user's own is imported from. An installed one needs no such help."""
    top = sys.modules.get(module.partition(".")[0])
    if top is None or top.__name__ == "gradlab" or top.__spec__ is None:
        return None
    place = next(iter(getattr(top, "__path__", ())), None) or getattr(top, "__file__", None)
    installed = sys.prefix, sys.base_prefix, site.getusersitepackages()
    return Path(place).resolve().parent if place and not place.startswith(installed) else None


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


class _Writer:
    def __init__(self, case: Case, removed: frozenset[Key], verified: bool = True) -> None:
        self.case, self.verified = case, verified
        self.pruner = Pruner(removed)
        self.definitions = Definitions(self.pruner)
        self.data: dict[str, np.ndarray] = {}
        self.modules: set[str] = set()
        self.pickled: set[str] = set()  # the variables that no code builds
        self.body, self.arguments = self._body()
        # A constructor call that was tried and rejected may have left a pickle behind.
        code = "\n".join([*self.definitions.statements, *self.body, self.arguments])
        self.pickles = {
            name: np.frombuffer(pickle, np.uint8)
            for name, pickle in self.definitions.pickles.items()
            if f"unpickle({name!r})" in code
        }
        self.data |= self.pickles

    def _body(self) -> tuple[list[str], str]:
        """The statements of the test, and the arguments of its `assert_close`."""
        case = self.case
        body = self._layer("layer", case.layer)
        inputs = case.inputs[0] if isinstance(case.inputs, tuple) and len(case.inputs) == 1 else case.inputs
        body.append(f"inputs = {self._value('inputs', inputs)}")
        if case.framework == "torch" and not hasattr(case.layer, "_modules"):
            self.modules.add("torch")
            body.append("inputs = torch.utils.data.default_convert(inputs)")
        options = {"on": config_code(case.on)}
        if case.against != Config("cpu", "float64"):
            options["against"] = config_code(case.against)
        if case.loss is weighted_sum:
            options["loss"] = "lambda output, gradient: (output * gradient).sum()"
        elif case.loss is not None:
            options["loss"] = self._value("loss", case.loss)
        if case.target is not None:
            body.append(f"target = {self._value('target', case.target)}")
            options["target"] = "target"
        if case.reference is not None:
            body += self._layer("reference", case.reference)
            options["reference_model"] = "reference"
        if case.seed:
            options["seed"] = str(case.seed)
        return body, f"layer, inputs, {', '.join(f'{key}={code}' for key, code in options.items())}"

    def text(self, finding: Finding, folder: Path, suffix: str) -> str:
        lines = ["# A minimal reproducer of a fault that gradlab found."]
        for note in (
            f"{finding.place}, {finding.phase}: {finding.cause}. {finding.evidence}",
            *self.contents(),
        ):
            lines += [f"# {line}" for line in textwrap.wrap(_printable(note), 100)]
        homes = [*(module.partition(" ")[0] for module in self._modules()), *self.definitions.homes]
        folders = sorted({os.path.relpath(own, folder) for own in map(_own_folder, homes) if own})
        lines += (
            [""]
            + ["import sys"] * bool(folders)
            + ["from pathlib import Path", ""] * bool(self.data or folders)
        )
        lines += [f"sys.path.append(str(Path(__file__).parent / {own!r}))" for own in folders]
        lines += [""] * bool(folders) + [f"import {module}" for module in self._modules()]
        if self.data:
            lines += ["", f'saved_arrays = dict(np.load(Path(__file__).with_suffix("{suffix}")))']
        return self._program(lines, f"test_{finding.cause}", f"gl.assert_close({self.arguments})")

    def try_out(self) -> Result | None:
        """Run the test in memory. None if it cannot run."""

        def run(layer: Any, inputs: Any, loss: Any = None, target: Any = None, **options: Any) -> Result:
            reference = options.get("reference_model")
            return replace(
                self.case, layer=layer, inputs=inputs, loss=loss, target=target, reference=reference
            ).run()

        if "pytest" in self.modules:
            return None
        imports = [f"import {module}" for module in self._modules()]
        scope: dict[str, Any] = {"__name__": "__main__", "saved_arrays": self.data}
        try:
            exec(self._program(imports, "_arguments", f"return lambda _run: _run({self.arguments})"), scope)
            return scope["_arguments"]()(run)
        except Exception:
            return None

    def contents(self) -> list[str]:
        """What a user should know before sharing the files."""
        weights = any(name.startswith(("layer.", "reference.")) for name in self.data)
        held = ["the inputs", *["the layer's weights"] * weights]
        held += ["source code that cannot be imported"] * bool(self.definitions.statements)
        held += ["pickled objects with their numeric settings"] * bool(self.pickles)
        parts, removed = self.pruner.parts, self.pruner.removed
        kept = [part.name for key, part in parts.items() if key not in removed]
        left_out = [part.name for key, part in parts.items() if key in removed]
        if len(left_out) > _MOST_NAMES:
            left_out[_MOST_NAMES:] = [f"and {len(left_out) - _MOST_NAMES} more"]
        reason = (
            "the test does not need them"
            if self.verified
            else "the test could not be run to see if it needs them"
        )
        lines = [f"Included: {', '.join([*held, *kept])}."]
        lines += [f"Left out, because {reason}: {', '.join(left_out)}."] * bool(left_out)
        return list(map(_printable, lines))

    def _modules(self) -> list[str]:
        return sorted({"numpy as np", "gradlab as gl", *self.modules, *self.definitions.modules})

    def _program(self, heading: list[str], name: str, last_line: str) -> str:
        helpers = [_FILL_IN] * ("pytest" in self.modules) + [UNPICKLE] * bool(self.pickles)
        function = f"def {name}():\n" + textwrap.indent("\n".join([*self.body, last_line]), "    ")
        return "\n\n\n".join(["\n".join(heading), *helpers, *self.definitions.statements, function]) + "\n"

    def _use(self, name: str, make: Callable[[], Code | None], value: Any, what: str) -> str:
        """Code that builds the value, or else that unpickles it."""
        try:
            if (code := make()) is None:
                self.pickled.add(name)
                code = self.definitions.pickled(value)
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
            return replace(self.case, **{variable: built}).run().finding is not None

        layer = self.pruner.copy(layer, variable)
        framework = framework_for(layer)
        state = layer.state_dict() if hasattr(layer, "_modules") else {}
        kind = getattr(layer, "__name__", type(layer).__name__)
        codes = filter(shows_the_fault, layer_codes(layer, self.definitions))
        lines = [f"{variable} = {self._use(variable, lambda: next(codes, None), layer, f'your {kind}')}"]
        if state:
            for name, value in state.items():
                array = (
                    framework.array(value) if isinstance(value, framework.tensor_type) else np.asarray(value)
                )
                dtype = widened(array.dtype) if is_float(array.dtype) else None
                self.data[f"{variable}.{name}"] = converted(array, "cpu", dtype)
            wrap = "torch.tensor({})" if framework.name == "torch" else "{}"
            self.modules |= {"torch"} if framework.name == "torch" else set()
            entry = wrap.format(f'saved_arrays["{variable}." + name]')
            lines.append(f"{variable}.load_state_dict({{name: {entry} for name in {variable}.state_dict()}})")
        return lines + [f"{variable}.eval()"] * (not getattr(layer, "training", True))

    def _value(self, name: str, value: Any) -> str:
        if isinstance(value, tuple | list):
            items = ", ".join(self._value(f"{name}[{index}]", item) for index, item in enumerate(value))
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
        if isinstance(value, dict):
            codes = {key: self._value(f"{name}[{key!r}]", item) for key, item in value.items()}
            return "{" + ", ".join(f"{key!r}: {code}" for key, code in codes.items()) + "}"
        if not isinstance(value, np.ndarray):
            value = self.pruner.variable(name, value)
            return self._use(
                name, lambda: value_code(value, self.definitions), value, f"a {type(value).__name__}"
            )
        # Written in memory order and then transposed, because the fault may depend on the layout.
        order = list(range(value.ndim)) if value.flags.c_contiguous else memory_order(value)
        stored = value.transpose(order).copy()
        if stored.size <= _INLINE:
            code = array_code(stored)
        else:
            code = f'saved_arrays["array{len(self.data)}"]'
            self.data[f"array{len(self.data)}"] = stored
        return code if value.flags.c_contiguous else f"{code}.transpose({np.argsort(order).tolist()})"
