"""The Lab: a debugger in a notebook cell.

chains/   editable chains, their data, their code and their file
state/    all that a Lab knows and does, as plain objects
drawing/  that state as rows, figures and text, in plain data
views/    the widgets that show those, and send back what the user does
"""

from importlib.util import find_spec

if _missing := [name for name in ("anywidget", "ipywidgets", "plotly") if find_spec(name) is None]:
    raise ImportError(
        f"The Lab needs {', '.join(_missing)}. Run `pip install '.[lab]'` in gradlab's checkout."
    )

from gradlab.ui.lab import Lab

__all__ = ["Lab"]
