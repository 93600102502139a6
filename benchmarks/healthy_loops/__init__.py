"""Rough but healthy training loops, in plain PyTorch, on which a watch must stay quiet.

Each kind takes a number of updates, builds its own models, data and optimizers, and returns the modules
that it trained. Tune the watch on `TUNING` only, so that `HELD_OUT` shows how it does on loops it never met.
"""

from . import digits, generative, mechanics, objectives, optimizers, reinforcement, stages

# A kind's place decides its half, so put new kinds last.
_THEMES = (digits, generative, reinforcement, stages, mechanics, optimizers, objectives)
_KINDS = [kind for theme in _THEMES for kind in theme.KINDS]

TUNING = {kind.__name__: kind for kind in _KINDS[::2]}
HELD_OUT = {kind.__name__: kind for kind in _KINDS[1::2]}
