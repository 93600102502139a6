"""`gl.Lab`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from IPython.display import display

from gradlab import examples, nn
from gradlab.backend import Config
from gradlab.backend.devices import gpu_count, gpu_index, require_device
from gradlab.check.checker import Checker
from gradlab.compare.selection import Accept, Patterns, Selection
from gradlab.examples import Example
from gradlab.nn.arguments import whole
from gradlab.replay.engine import engine_for
from gradlab.report import Report, Step
from gradlab.report.report import Values
from gradlab.ui.drawing.verdict import verdict
from gradlab.ui.state import caught, editing, script, sharing, stepping
from gradlab.ui.state.session import Notice, Session
from gradlab.ui.state.subject import Subject, copy_of
from gradlab.ui.views.parts import bundle
from gradlab.ui.views.window import Window
from gradlab.watch import TrainingFault

_FIRST_EXAMPLE = "groupnorm_cnn"


class Lab:
    """An interactive debugger in a notebook cell. It works on a copy of the model.

    Args:
        model: A gradlab or PyTorch module, or a function; an `Example` or its name; a `Report`; a
            `TrainingFault`; or the path of a saved report or chain. By default, an example.
        inputs: As in `gl.compare`; or the path of a report that `gl.watch` saved, to run that step again.
        on: The configuration to test, such as "cuda/float16".
        against: The configuration of the reference run.
        loss: A function `loss(output, target)`.
        target: The second argument of `loss`.
        reference_model: Another implementation to compare the model with.
        seed: Seeds dropout, new weights and random gradients.
        include: Patterns for the names of the layers to judge. By default, all layers.
        exclude: Patterns for the names of the layers to skip.
        accept: Findings that are intended, as {"layer pattern": "cause"}. They become warnings.
        layers: Your own modules and functions, by label, to add to the palette.
        causal: As in `gl.check`. With this or any of the next three, the check runs at once. Otherwise it
            runs when the Flow view is opened.
        attention_mask: As in `gl.check`.
        document_ids: As in `gl.check`.
        batch_axis: As in `gl.check`.

    Example:
        >>> lab = gl.Lab(nn.Chain(nn.Linear(4, 2)), gl.randn(3, 4), on="cpu/float16")
        >>> lab.report.ok
        True
        >>> lab.close()
    """

    def __init__(
        self,
        model: Any = None,
        inputs: Any = None,
        on: Config | str | None = None,
        against: Config | str = "cpu/float64",
        loss: Any = None,
        target: Any = None,
        reference_model: Any = None,
        seed: int = 0,
        *,
        include: Patterns = None,
        exclude: Patterns = None,
        accept: Accept = None,
        layers: Mapping[str, Any] | None = None,
        causal: bool | None = None,
        attention_mask: Any = None,
        document_ids: Any = None,
        batch_axis: int | None = None,
    ) -> None:
        self._session = session = Session()
        self._window = Window(session)
        parts = {"inputs": inputs, "loss": loss, "target": target, "reference_model": reference_model}
        parts = {name: value for name, value in parts.items() if value is not None}
        check = {
            "causal": causal,
            "attention_mask": attention_mask,
            "document_ids": document_ids,
            "batch_axis": batch_axis,
        }
        if check := {name: value for name, value in check.items() if value is not None}:
            parts["check"] = check
        selection = {"include": include, "exclude": exclude, "accept": accept}
        try:
            with session.changing():
                editing.offer(session, layers or {})
                self._open(model, parts, on, against, whole("seed", seed, least=0), selection)
                if session.inherit() and not session.notice:
                    session.notice = Notice("done", "Your changes in earlier Labs are in the Model menu.")
                session.listeners.append(self._window.draw)
        except BaseException:
            self.close()
            raise

    def _open(
        self, model: Any, parts: dict[str, Any], on: Any, against: Any, seed: int, selection: dict[str, Any]
    ) -> None:
        session, name = self._session, None
        for config in (Config.parse(side, device="cpu") for side in (on, against) if side is not None):
            require_device(config.device)
        step, seen = None, None
        if isinstance(model, TrainingFault):
            step, model = caught.from_fault(model, parts.get("loss")), model.report
        elif caught.names_a_file(parts.get("inputs")):
            step = caught.from_file(model, parts.pop("inputs"), parts.get("loss"))
        if step:
            found, seen = step
            model, saved = found.pop("model"), found.pop("on")
            is_here = saved.device == "cpu" or gpu_index(saved.device) < gpu_count()
            parts, on = found | parts, on or (saved if is_here else replace(saved, device="cpu"))
        if isinstance(model, Report):
            if parts or on:
                raise TypeError(
                    "A report has no model to run, so gl.Lab(report) takes no inputs or settings."
                )
            session.open_report(model)
            return
        if model is None and "inputs" not in parts:
            model = _FIRST_EXAMPLE
        is_file = isinstance(model, os.PathLike) or (isinstance(model, str) and "." in model)
        if isinstance(model, str) and not is_file:
            name, model = None if parts else model, examples.load(model)
        is_blank = is_file or model is None or (isinstance(model, nn.Chain) and not len(model))
        example = model if isinstance(model, Example) else Example(nn.Chain() if is_blank else model, None)
        given, on = replace(example, **parts), on or example.on
        if "check" in parts:
            given.check = {**(example.check or {}), **parts["check"]}
            if given.inputs is not None:  # a mask of the wrong shape is an error now, not in the background
                Checker(given.model, given.inputs, given.loss, given.target, on="cpu", **given.check)
        engine = engine_for(given.model, given.inputs, given.loss, given.target, seed)
        if given.inputs is None and not is_blank:
            raise TypeError("The Lab needs the model's inputs too, as in gl.Lab(model, x).")
        # A pattern that matches no layer is an error now, not later in the background.
        Selection(engine.layer_names(), **selection)
        session.open(Subject(given, name, selection, seen), on, against, seed)
        if is_file:
            requested = {"on": on, "against": None if against == "cpu/float64" else against}
            settings = {side: getattr(session.setup, side) for side, config in requested.items() if config}
            session.document.is_stock = True
            sharing.load(session, os.fspath(model), parts, **settings)

    def wait(self, timeout: float | None = None) -> Self:
        """Block until the background work is done, for at most `timeout` seconds. Returns this Lab.

        Example:
            >>> gl.Lab(nn.Chain(nn.Linear(4, 2)), gl.randn(3, 4)).wait().close()
        """
        self._session.wait(timeout)
        return self

    @property
    def report(self) -> Report:
        """The report for the current settings. Waits for the comparison, and raises if there is none."""
        session = self.wait()._session
        with session.lock:
            if session.failure:
                raise session.failure
            if session.report is None or not session.is_current:
                summary = verdict(session)
                raise ValueError(" ".join(["There is no report.", summary.headline, *summary.details]))
            return session.report

    @property
    def step(self) -> Step:
        """The `Step` under the cursor."""
        report = self.report
        assert self._session.cursor
        if not stepping.is_on_selection(self._session):
            raise ValueError(f"The selected layer, {self._session.selected!r}, did not run. Select another.")
        return report.steps[self._session.cursor.index]

    def tensors(self) -> dict[str, Values]:
        """Return the tensors of the step under the cursor, as `Report.tensors` does.

        Example:
            >>> lab = gl.Lab(nn.Chain(nn.Linear(4, 2)), gl.randn(3, 4))
            >>> lab.tensors()["output"].tested.shape
            (3, 2)
        """
        return self.report.tensors(self.step)

    def go(self, layer: str | int, phase: str | None = None) -> None:
        """Move the cursor to a layer.

        Args:
            layer: The layer's name, or its index in a chain.
            phase: "forward" or "backward". By default, either.

        Example:
            >>> lab = gl.Lab(nn.Chain(nn.Linear(4, 2), nn.ReLU()), gl.randn(3, 4))
            >>> lab.go(1, "backward")
            >>> lab.step.kind
            'ReLU'
        """
        if not any(step.layer == str(layer) and phase in (None, step.phase) for step in self.report.steps):
            raise ValueError(f"There is no {phase or 'forward or backward'} step of a layer {layer!r}.")
        with self._session.changing():
            stepping.select(self._session, str(layer), phase)

    def add(self, layer: Any) -> None:
        """Append `layer`, a module or a function, to the chain.

        Example:
            >>> lab = gl.Lab(nn.Chain(nn.Linear(4, 2)), gl.randn(3, 4))
            >>> lab.add(nn.ReLU())
            >>> len(lab.model)
            2
        """
        with self._session.changing():
            editing.add_module(self._session, layer)

    @property
    def model(self) -> Any:
        """A copy of the current model, with its edits and weights."""
        prepared = self.wait()._session.prepared
        if prepared is None or prepared.example is None:
            raise ValueError("There is no model: this is a saved report, or the chain does not run yet.")
        return copy_of(prepared.example.model)

    @property
    def code(self) -> str:
        """Python code that builds the chain and its data, and runs the comparison."""
        return script.code(self.wait()._session)

    @staticmethod
    def borrow(key: str) -> Example:
        """Return the layers, weights and data that the code in `Lab.code` takes from its Lab.

        Args:
            key: Identifies that Lab. The generated code contains it.

        Example:
            >>> given = gl.Lab.borrow(key)  # doctest: +SKIP
        """
        return script.borrow(key)

    @property
    def given(self) -> Example | None:
        """The model, inputs, loss and target that the Lab was opened on."""
        subject = self._session.subject
        return replace(subject.given, model=copy_of(subject.given.model)) if subject else None

    @property
    def layers(self) -> dict[str, nn.Module]:
        """Copies of your own layers in the palette, by label."""
        return {label: copy_of(layer) for label, layer in editing.own_layers(self._session).items()}

    def close(self) -> None:
        """Stop the background work, and free the widgets and the recorded runs.

        Example:
            >>> gl.Lab(nn.Chain(nn.Linear(4, 2)), gl.randn(3, 4)).close()
        """
        with self._session.lock:
            self._session.listeners.clear()
            self._session.clear()
        self._window.close()

    def __repr__(self) -> str:
        with self._session.lock:
            return f"<gradlab Lab: {verdict(self._session).headline}>"

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return bundle(self._window.box, "A gradlab Lab. Run this cell in JupyterLab to use it.")

    def _ipython_display_(self) -> None:
        display(self._repr_mimebundle_(), raw=True)
        with self._session.lock:
            self._window.display_still()
