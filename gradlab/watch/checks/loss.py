"""`gl.check`'s mistakes in the loss, read off the real graph and the tape."""

import math
from collections.abc import Sequence

from gradlab.check.loss import TAKE_LOGITS, broadcast_words, double_softmax_words, nll_words, pairs_all
from gradlab.frameworks.autograd import Node
from gradlab.frameworks.modules import function_name
from gradlab.frameworks.protocols import Tensor
from gradlab.judge.measure.source import Site
from gradlab.report import Finding
from gradlab.report.findings import Cause
from gradlab.trace.call import LOSS
from gradlab.watch.checks.base import Check, Context
from gradlab.watch.records import Pass
from gradlab.watch.tape import Call, Entry, history

_SQUASHING = ("softmax", "sigmoid")
_KEEP_VALUES = {
    "view",
    "unsafe_view",
    "reshape",
    "reshape_alias",
    "to_copy",
    "cast",
    "clone",
    "copy",
    "alias",
}
_KEEP_VALUES |= {"permute", "transpose", "t", "squeeze", "unsqueeze", "slice", "select", "index", "getitem"}
_PAIR_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "truediv")


class LossMistakes(Check):
    subject = "mistakes in the loss"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._seen: set[object] = set()  # places in the user's code

    def before_backward(self, backward: Pass, roots: Sequence[Tensor]) -> None:
        places = {backward.site.position, *(entry.site.position for entry in backward.entries)}
        if places <= self._seen:
            return
        self._seen |= places
        forward = history(*(entry for entry in backward.entries if isinstance(entry, Call)))
        for entry in backward.entries:
            if entry not in forward:
                self._check_operands(entry)
        nodes = {node.number: node for node in self.framework.autograd.nodes(roots, 0)}
        for node in nodes.values():
            self._check_node(node, nodes, backward)

    def _add(self, cause: Cause, words: tuple[str, str], op: str, site: Site) -> None:
        if not self.log.has(cause):
            self.log.add(
                Finding(LOSS, "forward", "warning", cause, *words, op=op, source=site.source or None)
            )

    def _check_operands(self, entry: Entry) -> None:
        op, slots = function_name(entry.function).strip("_").lower(), entry.slots
        if len(slots) == 2 and op in _PAIR_LOSSES + _ARITHMETIC:
            prediction, target = slots if slots[0].source else slots[::-1]
            is_target = not (target.source or target.is_lost)
            if prediction.source and is_target and pairs_all(prediction.shape, target.shape):
                self._add("broadcast", broadcast_words(op, prediction.shape, target.shape), op, entry.site)

    def _check_node(self, node: Node, nodes: dict[int, Node], backward: Pass) -> None:
        autograd = self.framework.autograd

        def parent(child: Node) -> Node | None:
            return nodes.get(edge[0]) if child.inputs and (edge := child.inputs[0]) else None

        def site_of(made: Node) -> Site:
            return next(
                (entry.site for entry in backward.entries if made.number in entry.nodes), backward.site
            )

        op, source = autograd.op_name(node), parent(node)
        if (
            op in _PAIR_LOSSES
            and source
            and autograd.op_name(source) == "expand"
            and (first := parent(source))
        ):
            given, pairs = autograd.result_shape(first), autograd.result_shape(source)
            if math.prod(pairs) == math.prod(given) ** 2 > 1:  # inside a model that computes its own loss
                target = pairs[-1:] if len(given) > 1 else (pairs[0], 1)
                self._add("broadcast", broadcast_words(op, given, target), op, site_of(node))
        if op in TAKE_LOGITS or op.startswith("nll_loss"):
            while source and autograd.op_name(source) in _KEEP_VALUES:
                source = parent(source)
            if source and (squash := autograd.op_name(source)) in _SQUASHING:
                calls = (entry for entry in backward.entries if isinstance(entry, Call))
                is_inside = any(source.number in call.nodes for call in calls)
                place = "the model" if is_inside else f"the loss ({site_of(source).source})"
                entries = (entry for entry in backward.entries if node.number in entry.nodes)
                called = next((function_name(e.function) for e in entries if not isinstance(e, Call)), op)
                words = double_softmax_words(called, squash, place)
                words = words if op in TAKE_LOGITS else nll_words(f"the result of a {squash}")
                self._add("double_softmax", words, op, site_of(node))
