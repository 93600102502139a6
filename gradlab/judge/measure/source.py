"""Find the expression in the user's code that is running an op."""

import dis
import itertools
import linecache
import sys
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

from gradlab.frameworks.object_graph import is_library

_LONGEST_CODE = 120  # characters
_RUNNERS = ("gradlab.replay.replay", "gradlab.check.checker")  # beyond them lies the caller's code
_PROGRAM = "gradlab.watch.program"  # it repeats ops of the user's, and knows where each was written
_LIBRARIES = ("gradlab", "torch", "numpy", "scipy", "cupy", "cupyx", "contextlib", "functools")


class Site(NamedTuple):
    code: str = ""  # the expression, for messages
    source: str = ""  # "model.py:12"
    position: object = None  # tells apart two expressions on one line
    is_attribute: bool = False  # it reads an attribute, and is not a call or an operator


def current_site(past_packages: bool = False) -> Site | None:
    """None if only library code runs, as in the library's backward rules.

    A model may come from an installed package, so that counts as the user's code unless `past_packages`.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module in _RUNNERS or module.startswith("threading"):
            return None
        if module == _PROGRAM and frame.f_code.co_name == "_run_at":
            return frame.f_locals["site"]
        if is_users(module) and not (past_packages and is_library(module)):
            return _locate(frame.f_code, frame.f_lasti)
        frame = frame.f_back
    return None


def source_label(filename: str, line: int | None) -> str:
    """As "model.py:12", or for a notebook's cell "In[3]:12"."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    cell = shell and shell.compile.format_code_name(filename)
    return f"{cell[1] if cell else Path(filename).name}:{line}"


def is_users(module: str) -> bool:
    return module.partition(".")[0] not in _LIBRARIES or module.startswith("gradlab.examples")


@lru_cache(maxsize=1024)
def _locate(code: CodeType, instruction: int) -> Site:
    first, last, start, end = next(itertools.islice(code.co_positions(), instruction // 2, None))
    first, last = first or code.co_firstlineno, last or first or code.co_firstlineno
    lines = [linecache.getline(code.co_filename, line).encode() for line in range(first, last + 1)]
    lines[-1] = lines[-1][:end]  # columns count bytes
    words = " ".join(b"".join(lines)[start:].decode(errors="replace").split())
    text = words.replace("( ", "(").replace(", )", ")").replace(" )", ")")
    text = text if len(text) <= _LONGEST_CODE else f"{text[: _LONGEST_CODE - 1]}…"
    is_attribute = dis.opname[code.co_code[instruction]] == "LOAD_ATTR"
    return Site(
        text, source_label(code.co_filename, first), (code.co_filename, first, start, end), is_attribute
    )
