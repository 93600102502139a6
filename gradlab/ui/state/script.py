"""The open chain and its comparison, as Python that gives the Lab's verdict."""

import secrets
from dataclasses import replace
from weakref import WeakValueDictionary

from gradlab.compare.selection import accepted_pairs
from gradlab.examples import Example
from gradlab.repair.source import config_code
from gradlab.ui.chains.code import chain_code
from gradlab.ui.state import checking, editing
from gradlab.ui.state.session import Session
from gradlab.ui.state.subject import copy_of, epsilon_of

_lent: WeakValueDictionary[str, Example] = WeakValueDictionary()


def borrow(key: str) -> Example:
    if (example := _lent.get(key)) is None:
        raise LookupError(
            "This code takes layers, weights or data from a Lab that is not open in this kernel. "
            "Open the Lab, and copy its Python code again."
        )
    return replace(example, model=copy_of(example.model))


def code(session: Session) -> str:
    layers = dict(editing.recipe_of(session).layers.walk())
    subject, prepared, setup = session.subject, session.prepared, session.setup
    if not (subject and prepared and prepared.assembly and prepared.example and prepared.serves(setup)):
        raise ValueError("The chain does not run yet, so there is no code for it.")
    model = prepared.example.model
    options = {"on": config_code(setup.on), "against": config_code(setup.against), "seed": str(setup.seed)}
    if prepared.example.reference_model is not None:
        options["reference_model"] = "given.reference_model"
    assert prepared.request
    for name in ("include", "exclude", "accept"):
        if (value := getattr(prepared.request, name)) is not None:
            options[name] = repr(accepted_pairs(value) if name == "accept" else value)

    kept = {
        name: layer.origin
        for name, layer in layers.items()
        if layer.source is not None and prepared.assembly.parts[layer.key].kept
        if layer.own or layer.source.state_dict()
    }
    lines: list[str] = []
    only_epsilons = all(patch.kind == "epsilon" for patch in setup.patches.values())
    if subject.name and only_epsilons and None not in kept.values():
        given, sources = (
            f"gl.examples.load({subject.name!r})",
            {name: str(origin) for name, origin in kept.items()},
        )
        lines += [
            f"setattr(model.get_submodule({name!r}), {epsilon_of(model.get_submodule(name))!r}, "
            f"{patch.value!r})"
            for name, patch in setup.patches.items()
        ]
    else:
        key, sources = secrets.token_hex(4), {name: name for name in kept}
        session.lent.append(_lent.setdefault(key, replace(subject.given, model=model)))
        given = f"gl.Lab.borrow({key!r})  # your own layers, weights and data, while that Lab is open"
    if "reference_model" in options and setup.training is not None:
        lines.append(f"given.reference_model.train({setup.training})")
    if session.document.is_checked:
        arguments = {
            name: repr(value) if isinstance(value, int) else f"given.check[{name!r}]"
            for name, value in checking.arguments(subject, setup)[0].items()
        }
        arguments |= {name: options[name] for name in ("on", "seed", "accept") if name in options}
        data = f"model, x, {prepared.assembly.loss.code}, {prepared.assembly.target.code}"
        lines.append(f"print(gl.check({data}, {', '.join(map('='.join, arguments.items()))}).diagnosis)")
    return chain_code(prepared.assembly, model, given, sources, lines, options, setup.training is not None)
