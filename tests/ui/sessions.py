"""Sessions to test, driven as the widgets drive them."""

import json

import numpy as np

from gradlab import nn
from gradlab.examples import Example
from gradlab.ui.drawing import inspector, layer_plots, rows, training, verdict
from gradlab.ui.state.session import Session
from gradlab.ui.state.subject import Subject


def do(session, action, *args, **options):
    with session.changing():
        result = action(session, *args, **options)
    session.wait(120)
    return result


def opened(model, inputs, on="cpu/float32", **rest):
    session = Session()
    do(session, Session.open, Subject(Example(model, inputs, **rest)), on, "cpu/float64", 0)
    return session


def example(name):
    session = Session()
    do(session, Session.open_example, name)
    return session


def empty():
    session = Session()
    do(session, Session.open_empty)
    return session


def values(*shape, scale=1.0):
    return np.random.default_rng(0).normal(0, scale, shape).astype(np.float32)


def small():
    return opened(nn.Chain(nn.Linear(6, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 3)), values(4, 6))


def square_norm(x):
    return x / ((x * x).mean(axis=-1, keepdims=True) + 1e-6).sqrt()


def broken():
    """Layer 1 overflows in float16."""
    model = nn.Chain(nn.ReLU(), square_norm, nn.Linear(8, 3))
    return opened(model, values(4, 8, scale=400), "cpu/float16")


def listed(session, field):
    return {row["name"]: row.get(field) for row in rows.rows(session)}


def draw_all(session):
    """Everything that the views would send, which must be strict JSON."""
    drawn = [rows.rows(session), rows.form(session), rows.menu(session), verdict.verdict(session)]
    if report := session.report:
        drawn.append(inspector.inspect(session.cursor))
        for phase in ("forward", "backward"):
            drawn += [layer_plots.by_layer(report, session.previous, phase, it) for it in ("error", "size")]
    return json.dumps(
        [*drawn, training.drift(session.trained.points if session.trained else ())], allow_nan=False
    )
