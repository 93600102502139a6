"""A chain as Python that runs. The user's text enters it only through repr."""

import textwrap
from collections.abc import Mapping

from gradlab.ui.chains import palette
from gradlab.ui.chains.assembly import Assembly
from gradlab.ui.chains.layers import Layer

_IMPORTS = {"copy.": "import copy", "functools.": "import functools", "np.": "import numpy as np"}


def chain_code(
    assembly: Assembly, example: str | None, afterwards: list[str], options: Mapping[str, str]
) -> str:
    """`afterwards` are lines that adjust the model, and `options` are `compare`'s, as code."""
    root = assembly.recipe.layers
    kept = {
        name: layer.origin
        for name, layer in root.walk()
        if layer.source is not None and layer.origin is not None and not layer.own
        if assembly.parts[layer.key].kept and layer.source.state_dict()
    }
    lines = [assembly.inputs.code, f"model = {_layer_code(root, assembly)}"]
    if kept:
        lines += [
            f"for new, old in {kept}.items():  # the weights that these layers came with",
            "    weights = given.model.get_submodule(old).state_dict()",
            "    model.get_submodule(new).load_state_dict(weights, strict=False)",
        ]
    if assembly.loss.value is not None:
        options = {"loss": assembly.loss.code, "target": assembly.target.code, **options}
    arguments = "".join(f"    {name}={code},\n" for name, code in options.items())
    body = "\n".join(
        [
            *lines,
            *afterwards,
            f"report = gl.compare(\n    model,\n    x,\n{arguments})",
            "print(report.diagnosis)",
        ]
    )

    head = [line for prefix, line in _IMPORTS.items() if prefix in body]
    head += ["import gradlab as gl", "from gradlab import nn", "", f"gl.manual_seed({options['seed']})"]
    if "given." in body:
        here = "lab.given  # what you passed to this Lab, if you named it `lab`"
        head.append(f"given = {f'gl.examples.load({example!r})' if example else here}")
    return "\n".join([*head, body, ""])


def _layer_code(layer: Layer, assembly: Assembly) -> str:
    if layer.own:
        if layer.origin is None:
            return f"lab.layers[{layer.kind!r}]"
        code = f"given.model.get_submodule({layer.origin!r})"
        copies = sum(it.origin == layer.origin for _, it in assembly.recipe.layers.walk())
        return f"copy.deepcopy({code})" if copies > 1 else code
    arguments = palette.call_text(layer.kind, assembly.parts[layer.key].values)
    if not layer.children:
        return f"nn.{layer.kind}({arguments})"
    named = any(child.name for child in layer.children)
    lines = [
        (f"{name!r}: " if named else "") + f"{_layer_code(child, assembly)},"
        for name, child in layer.named_children().items()
    ]
    inside = "\n".join(lines)
    inside = "{\n" + textwrap.indent(inside, "    ") + "\n}," if named else inside
    inside += f"\n{arguments}," if arguments else ""
    return f"nn.{layer.kind}(\n{textwrap.indent(inside, '    ')}\n)"
