"""`gl.plot_watch`."""

import math
import time
from typing import Any

from IPython.display import display

from gradlab.report import page
from gradlab.ui.drawing import training, words
from gradlab.ui.drawing.picture import picture
from gradlab.ui.views.front import Library, Timeline
from gradlab.ui.views.parts import Parts, bundle
from gradlab.ui.views.still import Still
from gradlab.watch import Watch

_PAUSE = 0.5  # seconds between redraws, so that a quick loop does not flood the browser


class WatchPlot:
    def __init__(self, watch: Watch) -> None:
        self._log, self._drawn_at = watch.log, -math.inf
        self._parts = parts = Parts()
        self._timeline = parts.make(Timeline)
        self._timeline.on_msg(lambda _, message, buffers: self._draw(message["options"]["map"]))
        self._still = Still(parts, "Run this cell to follow the run live.")
        self._box = parts.box("lab column", self._timeline.placed(parts), Library.shared(), self._still.cover)
        self._draw(next(iter(training.MAPS)))
        self._log.listeners.append(self._on_step)

    @property
    def shown(self) -> dict[str, Any]:
        """The figures and findings, as plain data."""
        return self._timeline.shown

    def _draw(self, chosen: str) -> None:
        began, self._timeline.shown = time.monotonic(), training.watch(self._log, chosen)
        self._drawn_at = began + 20 * (
            time.monotonic() - began
        )  # drawing takes at most a twentieth of the run

    def _on_step(self, is_last: bool) -> None:
        if is_last or time.monotonic() - self._drawn_at > _PAUSE:
            self._draw(self.shown["map"])
        if is_last:
            self._still.update(self._html())

    def _html(self) -> str:
        shown = self.shown
        lines = [
            shown["headline"],
            *(f"{finding['cause']}. {finding['text']}" for finding in shown["findings"]),
        ]
        drawing = picture(shown["figures"], ["Loss", "Gradient norm", f"{shown['map']}, by layer"])
        text = "".join(f"<p>{words.as_html(line)}</p>" for line in lines)
        image = page.image(drawing, "The training run")
        return f'<div class="mathjax_ignore tex2jax_ignore">{text}{image}</div>'

    def _ipython_display_(self) -> None:
        display(bundle(self._box, "A plot of gl.watch. Run this cell in JupyterLab to see it."), raw=True)
        self._still.display(self._html())


def plot_watch(watch: Watch) -> WatchPlot:
    """Follow a watch live in a notebook: the loss, the gradient norm, each layer's statistics, and the
    findings.

    Args:
        watch: What `gl.watch` returned.

    Returns:
        A widget. Display it before the loop starts, or afterwards. A saved notebook keeps a picture of it.

    Example:
        >>> with gl.watch(model, optimizer) as watch:  # doctest: +SKIP
        ...     display(gl.plot_watch(watch))
        ...     train(model, optimizer)
    """
    return WatchPlot(watch)
