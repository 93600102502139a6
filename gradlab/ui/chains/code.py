"""A chain as Python that runs. The user's text enters it only through repr."""

import textwrap
from collections.abc import Mapping

from gradlab.frameworks.modules import join
from gradlab.ui.chains import palette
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
    given: str,
    sources: Mapping[str, str],
    afterwards: list[str],
    options: Mapping[str, str],
) -> str:
    """All arguments but the first are code.

    given: makes the Example from which layers, weights and data are taken.
    sources: the layers that are taken from it, or whose weights are, and their names there.
    afterwards: lines that adjust the model.
    options: `compare`'s.
    """
    root = assembly.recipe.layers
    lines = [assembly.inputs.code, f"model = {_layer_code('', root, assembly, sources)}"]
    if kept := {name: sources[name] for name, it in root.walk() if name in sources and not it.own}:
        lines += [
            f"for new, old in {kept}.items():  # the weights that these layers came with",
            "    weights = given.model.get_submodule(old).state_dict()",
            "    model.get_submodule(new).load_state_dict(weights, strict=False)",
        ]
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


def _layer_code(path: str, layer: Layer, assembly: Assembly, sources: Mapping[str, str]) -> str:
    if layer.own:
        code = f"given.model.get_submodule({sources[path]!r})"
        return f"copy.deepcopy({code})" if list(sources.values()).count(sources[path]) > 1 else code
    part = assembly.parts[layer.key]
    arguments = palette.call_text(layer.kind, part.values)
    if not layer.children:
        code = f"nn.{layer.kind}({arguments})"
        return f"seeded({layer.key}, lambda: {code})" if part.drawn else code
    named = any(child.name for child in layer.children)
    lines = [
        (f"{name!r}: " if named else "") + f"{_layer_code(join(path, name), child, assembly, sources)},"
        for name, child in layer.named_children().items()
    ]
    inside = "\n".join(lines)
    inside = "{\n" + textwrap.indent(inside, "    ") + "\n}," if named else inside
    inside += f"\n{arguments}," if arguments else ""
    return f"nn.{layer.kind}(\n{textwrap.indent(inside, '    ')}\n)"
