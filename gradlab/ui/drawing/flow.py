"""The Flow view: which samples and positions of the input the selected layer's output depends on."""

from html import escape

import numpy as np

from gradlab.check.dependence import Dependence
from gradlab.report import text
from gradlab.ui.drawing import words
from gradlab.ui.state.session import Session

_SIDE = 192  # pixels
_LEGEND = (
    '<div class="gl-flow-legend"><span><i class="gl-reads"></i>depends on it</span>'
    '<span><i class="gl-leaks">×</i>depends on it, and must not</span>'
    '<span><i class="gl-barred"></i>must not, and does not</span></div>'
)


def as_html(session: Session) -> str:
    checked = session.current_check
    if checked is None or checked.maps is None:
        if checked and checked.failure:
            return _sentence(f"The flow could not be traced: {checked.failure}")
        if any(not job.cancelled for job in session.jobs):
            return _sentence("Tracing what each layer depends on…")
        runs = session.prepared and session.prepared.comparer
        return _sentence("The check was cancelled." if runs else "This needs a model that runs.")
    layer, step = session.selected or "", session.cursor.step if session.cursor else None
    call = step.call if step and step.layer == layer else 0
    maps = checked.maps.get((layer, call), {})
    name = ("The model" if not layer else f"Layer {layer}") + f", call {call + 1}" * bool(call)
    if not maps and layer == "loss":
        lines = ["The loss has no map, since it may mix samples and positions. Select a layer before it."]
    else:
        lines = [_summary(axis, maps.get(axis)) for axis in ("samples", "positions")]
    is_marked = any((found.depends & found.forbidden).any() for found in maps.values())
    if is_marked and checked.report and not any("leak" in found.cause for found in checked.report.findings):
        lines.append("The check found no leak in the model's own output, so these marks may be harmless.")
    notes = "".join(map(_sentence, checked.report.notes if checked.report else ()))
    about = (
        f'<div class="gl-flow-about"><b>{escape("The loss" if layer == "loss" else name)}</b>'
        f"{''.join(map(_sentence, lines))}{_LEGEND * bool(maps)}"
        f"{f'<details><summary>What was not checked</summary>{notes}</details>' * bool(notes)}</div>"
    )
    drawn = "".join(_heat_map(axis, found) for axis, found in maps.items())
    return f'<div class="gl-flow-maps mathjax_ignore tex2jax_ignore">{drawn}{about}</div>'


def _sentence(sentence: str) -> str:
    return f"<p>{words.as_html(sentence)}</p>"


def _group(found: Dependence, axis: str, index: int) -> str:
    """Such as "position 3", or "positions from 12" where a cell stands for several."""
    is_single = found.starts[-1] == len(found.starts) - 1
    return f"{axis[:-1]} {index}" if is_single else f"{axis} from {found.starts[index]}"


def _summary(axis: str, found: Dependence | None) -> str:
    if found is None:
        return f"No map of {axis}: gradlab cannot find an axis of two or more {axis} in this output."
    leaks = np.argwhere(found.depends & found.forbidden)
    if len(leaks):
        output, given = (_group(found, axis, index) for index in leaks[0])
        more = f" In all, {len(leaks)} cells are marked." * (len(leaks) > 1)
        return f"{text.MARKS['error']} The output at {output} depends on the input at {given}.{more}"
    if not found.forbidden.any():
        return "Any position may depend on any other. Choose causal if none may read a later one."
    return f"{text.MARKS['clean']} No leak between {axis} in this output."


def _heat_map(axis: str, found: Dependence) -> str:
    count, cells = len(found.starts), []
    for (row, column), depends in np.ndenumerate(found.depends):
        forbidden = found.forbidden[row, column]
        if depends:
            hint = f"Output {_group(found, axis, row)} depends on input {_group(found, axis, column)}"
            kind, mark = ("leaks", "×") if forbidden else ("reads", "")
            cells.append(f'<i class="gl-{kind}" title="{hint}">{mark}</i>')
        else:
            cells.append('<i class="gl-barred"></i>' if forbidden else "<i></i>")
    size = _SIDE // count
    style = f"grid-template: repeat({count}, {size}px) / repeat({count}, {size}px); font-size: {size}px"
    ends = "<span>0</span><span>{}</span>" + f"<span>{found.starts[-1]}</span>"
    return (
        f'<div class="gl-flow-map gl-{axis}"><div class="gl-flow-rows">{ends.format(f"output {axis}")}</div>'
        f'<div class="gl-flow-cells" role="img" aria-label="Dependence between {axis}" style="{style}">'
        f'{"".join(cells)}</div><div class="gl-flow-columns">{ends.format(f"input {axis}")}</div></div>'
    )
