"""gradlab's pytest plugin: check a block of code against a golden recording.

pytest loads it in every run. It lies outside the package, so that this imports neither gradlab nor NumPy.
"""

import hashlib
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from gradlab.trace import Recording


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("gradlab").addoption(
        "--update-golden",
        action="store_true",
        help="write gradlab's golden recordings, instead of checking them",
    )


class Golden:
    """The `golden` fixture of one test."""

    def __init__(self, test: pytest.Item) -> None:
        self._test = test
        self._used: set[Path] = set()

    @contextmanager
    def __call__(
        self,
        model: Any,
        name: str | None = None,
        *,
        names: Mapping[str, str] | None = None,
        whole: bool = False,
    ) -> Iterator["Recording"]:
        """Record what the block runs of `model`, and fail the test if it differs from the golden recording.

        Args:
            model: A PyTorch, gradlab or Flax module.
            name: Tells several blocks of one test apart.
            names: As in `gl.diff`: layers, and their names in the golden recording.
            whole: As in `gl.record`: keep large tensors whole.

        Example:
            def test_training_step(golden):
                with golden(model):
                    model(x).sum().backward()
        """
        __tracebackhide__ = True
        import gradlab as gl
        from gradlab.trace import file

        path, config = self.path(name), self._test.config
        if path in self._used:
            raise ValueError(
                f"Two blocks of this test would share {path.name}. Name each one: golden(model, 'decode')."
            )
        self._used.add(path)
        updating = config.getoption("update_golden")
        test = f"{os.path.relpath(self._test.path)}::{self._test.nodeid.partition('::')[2]}"
        command = f"pytest {shlex.quote(test)} --update-golden"
        if not (updating or path.exists()):
            pytest.fail(
                f"There is no golden recording at {path}.\nTo make it, run `{command}`, and commit the file.",
                pytrace=False,
            )
        with gl.record(model, whole=whole) as recording:
            yield recording
        if updating:
            path.parent.mkdir(parents=True, exist_ok=True)
            file.save(recording, path)
            return
        golden = file.load(path)
        report = gl.diff(recording, golden, names=names)
        if not report.ok or bool(recording.gradients) != bool(golden.gradients):
            pytest.fail(
                f"This run does not match the golden recording {path}.\n\n{report.diagnosis}\n\n"
                f"If the change is intended, run `{command}`.",
                pytrace=False,
            )

    def path(self, name: str | None = None) -> Path:
        """Where a block's recording is kept: `golden/<test file>/<test>.gradrun`, beside the test file."""
        classes = [node.name for node in self._test.listchain() if isinstance(node, pytest.Class)]
        test = ".".join([*classes, self._test.name])
        stem = test if name is None else f"{test}-{name}"
        # The hash distinguishes ids that differ only in case, or in characters that a file name cannot
        # contain.
        if not re.fullmatch(r"[\w.]{1,100}(-[a-z0-9_]{1,40})?", stem, re.ASCII):
            digest = hashlib.sha256(ascii((test, name)).encode()).hexdigest()[:8]
            stem = f"{re.sub(r'[^A-Za-z0-9_.]+', '-', stem)[:100].rstrip('-')}-{digest}"
        return self._test.path.parent / "golden" / self._test.path.stem / f"{stem}.gradrun"


@pytest.fixture
def golden(request: pytest.FixtureRequest) -> Golden:
    """Check a block against its golden recording: `with golden(model): model(x).sum().backward()`."""
    return Golden(request.node)
