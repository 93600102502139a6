"""Run a large model in float64, using little more memory than its own weights take.

A weight is upcast only while a layer reads it, and backward recomputes each block instead of keeping its
activations. A model whose weights are on disk runs in the same way, but keeps its activations, so that its
calls can be replayed. Its backward fetches each weight again.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from gradlab.backend.heap import trim_heap
from gradlab.backend.torch_bridge import lazy_copy, torch_dtype
from gradlab.frameworks.modules import count_weights, entries, walk
from gradlab.frameworks.randomness import Randomness
from gradlab.frameworks.tree import leaves, map_leaves
from gradlab.trace.call import Diverged

STORED = "_gradlab_stored"  # a placeholder's attribute: the weight as the user stores it
ON_DISK = "_gradlab_on_disk"  # marks a weight that is a mapped file
_SOURCE = "_gradlab_stand_in"  # a fetched weight's attribute: its placeholder
_BLOCK_SHARE = 1 / 8  # of the weights. The blocks are the outermost layers that have at most this share


def _fetch(stand_in: torch.Tensor) -> torch.Tensor:
    if stand_in.is_cpu:
        trim_heap()
    with torch._C._DisableTorchDispatch():
        return vars(stand_in)[STORED].to(stand_in.device).to(stand_in.dtype, copy=True)


def _pack(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Save a weight, or autocast's copy of one, as a function that fetches it again in backward."""
    base = tensor if tensor._base is None else tensor._base
    stand_in, node, version = vars(base).get(_SOURCE), base.grad_fn, tensor._version
    if node is not None and node.name() == "ToCopyBackward0":
        stand_in = getattr(node.next_functions[0][0], "stand_in", None)
    if stand_in is not None and not version and (base.device, base.dtype) == (stand_in.device, tensor.dtype):
        dtype, layout = tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())
        return lambda: _fetch(stand_in).to(dtype).as_strided(*layout)
    tensor = tensor.detach()

    def unchanged() -> torch.Tensor:
        if tensor._version != version:  # autograd leaves this check to the hooks
            raise RuntimeError("a tensor that backward needs has been modified by an inplace operation")
        return tensor

    return unchanged


class _Widen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: torch.Tensor) -> torch.Tensor:
        ctx.stand_in = stand_in
        return _fetch(stand_in)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


class _Weights(dict[str, Any]):
    """A module's `_parameters`."""

    in_use: dict[object, torch.Tensor]
    readers: list[set[int]]

    def __getitem__(self, key: str) -> Any:
        weight = super().__getitem__(key)
        if weight is None or STORED not in vars(weight):
            return weight
        if (use := (id(weight), torch.is_grad_enabled())) not in self.in_use:
            self.in_use[use] = _Widen.apply(weight)
            vars(self.in_use[use])[_SOURCE] = weight
        self.readers[-1].add(id(weight))
        return self.in_use[use]

    def items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        return ((key, self[key]) for key in self)

    def values(self) -> Iterator[Any]:  # type: ignore[override]
        return (self[key] for key in self)


class TorchOffload:
    def __init__(self, model: torch.nn.Module, recomputes: bool) -> None:
        self._recomputes, self._limit = recomputes, _BLOCK_SHARE * count_weights(model)
        self._in_use: dict[object, torch.Tensor] = {}  # until the next layer begins or ends
        self._inside_block = False
        self._reads: dict[int, set[int]] = defaultdict(
            set
        )  # the stand-ins that each layer's own code has read
        self._readers = [set[int]()]  # the same for the layers that are running

    def placed(self, weight: torch.Tensor, device: str | None, dtype: np.dtype | None) -> torch.Tensor:
        wide = torch_dtype(dtype) if dtype is not None and weight.is_floating_point() else weight.dtype
        nothing = torch.zeros((), dtype=wide, device=device or weight.device).expand(weight.shape)
        stand_in = torch.nn.Parameter(nothing, weight.requires_grad)
        vars(stand_in).update(
            vars(weight) | {STORED: weight.detach() if ON_DISK in vars(weight) else lazy_copy(weight)}
        )
        return stand_in

    def prepare(self, copy: torch.nn.Module) -> None:
        for _, module in walk(copy):
            if any(STORED in vars(weight) for _, weight in entries(module._parameters)):
                table = module.__dict__["_parameters"] = _Weights(module._parameters)
                table.in_use, table.readers = self._in_use, self._readers

    def fetched(self, weight: torch.Tensor) -> torch.Tensor | None:
        return _fetch(weight) if STORED in vars(weight) else None

    def is_unread(self, module: torch.nn.Module, weight: torch.Tensor) -> bool:
        return STORED in vars(weight) and id(weight) not in self._reads[id(module)]

    def call(
        self, module: Any, function: Callable[..., Any], randomness: Randomness, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._in_use.clear()
        self._readers.append(self._reads[id(module)])
        try:
            if not self._recomputes and any(
                STORED in vars(entry) for _, entry in entries(module._parameters)
            ):
                with torch.autograd.graph.saved_tensors_hooks(_pack, operator.call):
                    return function(*args, **kwargs)
            if (
                self._inside_block
                or not self._recomputes
                or not torch.is_grad_enabled()
                or not 0 < count_weights(module) <= self._limit
            ):
                return function(*args, **kwargs)
            return self._call_block(function, randomness, args, kwargs)
        finally:
            self._in_use.clear()
            self._readers.pop()

    def _call_block(
        self, function: Callable[..., Any], randomness: Randomness, args: Any, kwargs: Any
    ) -> Any:
        # The block may modify its arguments, such as a key-value cache.
        arguments = [(args, kwargs), map_leaves((args, kwargs), torch.Tensor, lambda _, tensor: tensor)]
        state = randomness.state()
        sizes: list[list[torch.Tensor]] = []

        def run() -> Any:
            (given, named), again = arguments.pop(0), bool(sizes)
            if again:
                randomness.restore(state)
            outer, self._inside_block = self._inside_block, True
            try:
                result = function(*given, **named)
            finally:
                self._inside_block = outer
                self._in_use.clear()
            with torch.no_grad(), torch._C._DisableTorchDispatch():
                results = leaves(result, torch.Tensor, objects=False).values()
                sizes.append([result.norm() for result in results if result.is_floating_point()])
                if again and not all(torch.isclose(a, b, 1e-6, 0, True) for a, b in zip(*sizes, strict=True)):
                    raise Diverged("a block gives a different result when it is run again")
            return result

        with set_checkpoint_early_stop(False):
            return checkpoint(run, use_reentrant=False, preserve_rng_state=False)
