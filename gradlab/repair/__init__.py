"""From a diagnosis to a repair: a precision plan, and a minimal reproducer."""

from gradlab.repair.plan import Plan, plan_precision, with_precision
from gradlab.repair.shrinker import Reproducer, shrink

__all__ = ["Plan", "Reproducer", "plan_precision", "shrink", "with_precision"]
