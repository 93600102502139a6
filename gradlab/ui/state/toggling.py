"""Changes to the device, the precision and the mode, and fixes that are applied by a click."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple

from gradlab.backend import Config
from gradlab.backend.devices import require_device
from gradlab.backend.dtypes import limits
from gradlab.nn.arguments import whole
from gradlab.report import Finding, Report
from gradlab.report.findings import Remedy
from gradlab.ui.chains.layers import describe
from gradlab.ui.state.session import Session
from gradlab.ui.state.subject import builtin_for

Side = Literal["on", "against"]
DTYPES = {"float64": "f64", "float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def configure(session: Session, side: Side, **changes: Any) -> None:
    config: Any = {side: replace(getattr(session.setup, side), **changes)}
    session.change(replace(session.setup, **config))


def in_dtype(config: Config, dtype: str) -> Config:
    """Under autocast, a half type is the one to autocast to."""
    if config.autocast and dtype.endswith("16"):
        return replace(config, autocast=dtype)
    return replace(config, dtype=dtype, autocast=None)


def set_device(session: Session, side: Side, device: str) -> None:
    if not getattr(session.setup, side).device.startswith(device):  # "cuda:1" stays
        configure(session, side, device=require_device(device))


def set_dtype(session: Session, side: Side, dtype: str) -> None:
    configure(session, side, **vars(in_dtype(getattr(session.setup, side), dtype)))


def toggle_autocast(session: Session) -> None:
    on = session.setup.on
    if on.autocast:
        configure(session, "on", dtype=on.autocast, autocast=None)
    else:
        configure(session, "on", autocast=True)


def set_layer_dtype(session: Session, layer: str, dtype: str | None) -> None:
    on = session.setup.on
    layers = {name: kind for name, kind in {**on.layers, layer: dtype}.items() if kind}
    configure(session, "on", layers=layers, keep_wide=tuple(name for name in on.keep_wide if name in layers))


def clear_fixes(session: Session) -> None:
    on = replace(session.setup.on, layers={}, keep_wide=(), loss_scale=1.0)
    session.change(replace(session.setup, on=on, patches={}, accepted={}))


def accept_culprit(session: Session) -> None:
    """It is meant, and from now on only a warning."""
    if session.is_current and session.report and (finding := session.report.culprit):
        accepted = session.setup.accepted
        causes = (*accepted.get(finding.layer, ()), finding.cause)
        session.change(replace(session.setup, accepted={**accepted, finding.layer: causes}))


def set_training(session: Session, training: bool) -> None:
    if training != session.training:
        session.change(replace(session.setup, training=training))


def set_causal(session: Session, causal: bool | None) -> None:
    session.change(replace(session.setup, causal=causal))


def show_flow(session: Session) -> None:
    """From now on, the open model is checked after each comparison."""
    session.document.shows_flow = True
    session.check()


def set_seed(session: Session, seed: int) -> None:
    session.change(replace(session.setup, seed=whole("The seed", seed, least=0)))


class Fix(NamedTuple):
    label: str
    finding: Finding
    remedy: Remedy


def fixes(session: Session) -> list[Fix]:
    """Those that were tried on the culprit, and worked. With no culprit, those of the first warning."""
    report = session.report
    if report is None or session.subject is None or not session.is_current:
        return []
    finding = report.culprit or next(
        (finding for finding in report.findings if finding.remedies and not finding.accepted), None
    )
    if finding is None:
        return []
    labelled = ((_label(report, finding, remedy), remedy) for remedy in finding.remedies if remedy.worked)
    return [Fix(label, finding, remedy) for label, remedy in labelled if label]


def _label(report: Report, finding: Finding, remedy: Remedy) -> str | None:
    if remedy.kind == "loss_scale":
        return f"Scale the loss by {remedy.value:,.0f}"
    if remedy.kind == "tf32":
        return "Turn TF32 off"
    if remedy.kind == "dtype":
        # A result that does not fit would overflow as it is cast back. That takes a precision plan.
        tensors = (
            tensor for step in report.steps if finding in report.findings_at(step) for tensor in step.tensors
        )
        peak = max(
            (tensor.reference.largest for tensor in tensors if tensor.reference and tensor.role == "output"),
            default=0,
        )
        return f"Run it in {remedy.value}" if peak <= limits(report.on.dtype).largest else None
    if finding.layer in ("", "loss"):
        return None
    return f"Raise eps to {remedy.value:g}" if remedy.kind == "epsilon" else f"Use {remedy.value}"


def apply_fix(session: Session, fix: Fix) -> None:
    name, remedy, setup = fix.finding.layer, fix.remedy, session.setup
    layer = setup.layers.find(name) if setup.layers else None
    session.selected = name
    if remedy.kind == "dtype":
        set_layer_dtype(session, name, str(remedy.value))
    elif remedy.kind == "loss_scale":
        configure(session, "on", loss_scale=remedy.value)
    elif remedy.kind == "tf32":
        configure(session, "on", tf32=False)
    elif setup.recipe and layer and (remedy.kind == "builtin" or not layer.own):
        if remedy.kind == "epsilon":
            new = replace(layer, arguments={**layer.arguments, "eps": str(remedy.value)})
        else:
            assert session.prepared and session.prepared.example
            module = builtin_for(session.prepared.example.model.get_submodule(name), str(remedy.value))
            new = replace(describe(module, False, layer.key), name=layer.name)
        session.change(
            setup.with_recipe(replace(setup.recipe, layers=setup.recipe.layers.swapped(layer, new)))
        )
    else:
        session.change(replace(setup, patches={**setup.patches, name: remedy}))
