"""Every public function and class explains its arguments, and has an example that runs."""

import doctest
import inspect
import re
from importlib import import_module

import numpy as np
import pytest

import gradlab as gl
from gradlab import nn

MODULES = ["gradlab", "gradlab.nn", "gradlab.optim", "gradlab.examples", "gradlab.fused"]
OPTIONAL = {"TrainerCallback": "transformers", "LightningCallback": "lightning"}
CLASSES = [gl.Tensor, gl.Report, gl.Lab]


def exported():
    found = {f"gradlab.{name}": getattr(gl, name) for name in ("Lab", "load")}
    for module in map(import_module, MODULES):
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    for owner in CLASSES:
        found |= {f"{owner.__name__}.{name}": method for name, method in public(owner, inspect.isfunction)}
    first_names = {value: name for name, value in reversed(found.items()) if callable(value)}
    return {name: value for value, name in first_names.items()}


def public(owner, kind):
    return [(name, member) for name, member in inspect.getmembers(owner, kind) if not name.startswith("_")]


def run_examples(name, value):
    scope = {"gl": gl, "nn": nn, "np": np}
    test = doctest.DocTestParser().get_doctest(value.__doc__, scope, name, None, None)
    output = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    assert not runner.run(test, out=output.append).failed, "".join(output)


def check(name, value):
    assert ">>>" in (value.__doc__ or ""), f"{name} needs a docstring with an example."
    text = value.__doc__.partition("Example:")[0]
    if "arguments are those of `compare`" in text:
        text += gl.compare.__doc__
    arguments = inspect.signature(value).parameters.keys() - {"self", "args", "kwargs"}
    assert not {argument for argument in arguments if not re.search(rf"\b{argument}\b", text)}
    run_examples(name, value)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gl.manual_seed(0)


@pytest.mark.parametrize(("name", "value"), exported().items(), ids=list(exported()))
def test_a_public_name_is_documented(name, value):
    check(name, value)


@pytest.mark.parametrize("name", OPTIONAL)
def test_a_callback_is_documented(name):
    pytest.importorskip(OPTIONAL[name])
    check(name, getattr(gl, name))
    options = inspect.signature(gl.watch).parameters.keys() - {"model", "optimizer"}
    assert all(option in getattr(gl, name).__doc__ for option in options)


@pytest.mark.parametrize("owner", [*CLASSES, nn.Module, gl.optim.Optimizer, gl.Config, gl.Step, gl.Finding])
def test_every_method_and_property_has_a_docstring(owner):
    for name, member in public(
        owner, lambda member: inspect.isroutine(member) or isinstance(member, property)
    ):
        assert member.__doc__, name
        if owner not in CLASSES:
            run_examples(name, member)
