"""A chain as Python that runs. The user's text enters it only through repr."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping

from gradlab import nn
from gradlab.frameworks.modules import join
from gradlab.ui.chains import palette, weights
from gradlab.ui.chains.assembly import Assembly
from gradlab.ui.chains.layers import Layer

_IMPORTS = {"copy.": "import copy", "functools.": "import functools", "np.": "import numpy as np"}
_SEEDED = """
def seeded(number, make):
    gl.manual_seed([{seed}, number])  # as the Lab draws each layer's weights
    return make()

"""


def chain_code(
    assembly: Assembly,
    model: nn.Module,
    given: str,
    sources: Mapping[str, str],
    afterwards: list[str],
    options: Mapping[str, str],
    forced_mode: bool,
) -> str:
    """`given`, `afterwards` and the values of `options` are code.

    model: the chain as the Lab runs it, with its fixes and mode.
    given: makes the Example from which layers, weights and data are taken.
    sources: the layers that are taken from it, or whose weights are, and their names there.
    afterwards: lines that adjust the model.
    options: `compare`'s.
    forced_mode: the user chose one mode for all layers.
    """
    root = assembly.recipe.layers
    writer = _LayerWriter(assembly, sources)
    chain = writer.code("", root)
    lines = [assembly.inputs.code, *writer.definitions, f"model = {chain}"]
    built_in = {
        name: model.get_submodule(name) for name, layer in root.walk() if not (layer.own or layer.is_block)
    }
    first_uses: dict[nn.Module, str] = {}
    distinct = {
        name: module for name, module in built_in.items() if first_uses.setdefault(module, name) == name
    }
    lines += [line for name, module in distinct.items() for line in _dtype_lines(name, module)]
    if kept := {name: sources[name] for name in distinct if name in sources}:
        lines += [
            f"for new, old in {kept}.items():  # the weights that these layers came with",
            "    weights = given.model.get_submodule(old).state_dict()",
            "    model.get_submodule(new).load_state_dict(weights, strict=False)",
        ]
    lines += _tie_lines(model, built_in)
    lines += [
        f"{_tensor_code(join(name, weight))}.requires_grad = False"
        for name, module in distinct.items()
        for weight in weights.frozen_in(module)
    ]
    lines += _mode_lines(model, forced_mode)
    if assembly.loss.value is not None:
        options = {"loss": assembly.loss.code, "target": assembly.target.code, **options}
    arguments = "".join(f"    {name}={code},\n" for name, code in options.items())
    body = "\n".join([*lines, *afterwards, f"return gl.compare(\n    model,\n    x,\n{arguments})"])
    body = f"given = {given}\n{body}" if "given." in body else body

    head = [line for prefix, line in _IMPORTS.items() if prefix in body]
    head += ["import gradlab as gl", "from gradlab import nn", ""]
    head += [_SEEDED.format(seed=options["seed"]) if "seeded(" in body else ""]
    # A function, so that the notebook's own `model` and `x` stay as they are.
    function = f"def compare_chain():\n{textwrap.indent(body, '    ')}"
    return "\n".join([*head, function, "", "", "report = compare_chain()", "print(report.diagnosis)", ""])


class _LayerWriter:
    """A built-in layer that is used twice gets a variable, which `definitions` assigns."""

    def __init__(self, assembly: Assembly, sources: Mapping[str, str]) -> None:
        self._parts, self._sources = assembly.parts, sources
        self._uses = Counter(part.module for part in assembly.parts.values() if part.module is not None)
        self._variables: dict[nn.Module, str] = {}
        self.definitions: list[str] = []

    def code(self, path: str, layer: Layer) -> str:
        if layer.own:
            source = self._sources[path]
            code = f"given.model.get_submodule({source!r})"
            return f"copy.deepcopy({code})" if list(self._sources.values()).count(source) > 1 else code
        module = self._parts[layer.key].module
        if module is None or self._uses[module] == 1:
            return self._constructor(path, layer)
        if module not in self._variables:
            code = self._constructor(path, layer)
            self._variables[module] = f"shared_{len(self._variables) + 1}"
            self.definitions.append(f"{self._variables[module]} = {code}")
        return self._variables[module]

    def _constructor(self, path: str, layer: Layer) -> str:
        part = self._parts[layer.key]
        arguments = palette.call_text(layer.kind, part.values)
        if not layer.children:
            code = f"nn.{layer.kind}({arguments})"
            return f"seeded({layer.key}, lambda: {code})" if part.drawn else code
        named = any(child.name for child in layer.children)
        lines = [
            (f"{name!r}: " if named else "") + f"{self.code(join(path, name), child)},"
            for name, child in layer.named_children().items()
        ]
        inside = "\n".join(lines)
        inside = "{\n" + textwrap.indent(inside, "    ") + "\n}," if named else inside
        inside += f"\n{arguments}," if arguments else ""
        return f"nn.{layer.kind}(\n{textwrap.indent(inside, '    ')}\n)"


def _tensor_code(name: str) -> str:
    path, _, attribute = name.rpartition(".")
    module = f"model.get_submodule({path!r})"
    return f"{module}.{attribute}" if attribute.isidentifier() else f"getattr({module}, {attribute!r})"


def _dtype_lines(path: str, module: nn.Module) -> list[str]:
    dtypes = weights.dtypes_of(module)
    if len(distinct := set(dtypes.values())) == 1:
        return [f"model.get_submodule({path!r}).to({dtype!r})" for dtype in distinct - {"float32"}]
    tensors = {_tensor_code(join(path, name)): dtype for name, dtype in dtypes.items() if dtype != "float32"}
    return [f"{tensor}.data = {tensor}.data.astype({dtype!r})" for tensor, dtype in tensors.items()]


def _tie_lines(model: nn.Module, built_in: Mapping[str, nn.Module]) -> Iterator[str]:
    """For a tensor that two different modules hold. Ties among the user's own layers come with them."""
    rebuilt = {id(tensor) for module in built_in.values() for tensor in weights.tensors_of(module).values()}
    first_names: dict[int, str] = {}
    for path, module in model.named_modules():
        for attribute, tensor in (module._parameters | module._buffers).items():
            name = join(path, attribute)
            if id(tensor) in rebuilt and (first := first_names.setdefault(id(tensor), name)) != name:
                yield f"setattr(model.get_submodule({path!r}), {attribute!r}, {_tensor_code(first)})  # tied"


def _mode_lines(model: nn.Module, forced: bool) -> Iterator[str]:
    if forced or not model.training:
        yield f"model.train({model.training})"
    for name, module in model.named_modules():
        if module.training != model.training:
            yield f"model.get_submodule({name!r}).training = {module.training}"
