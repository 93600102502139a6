"""See, and lift to float64, every op that PyTorch dispatches, in forward and in backward."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gradlab.engines.framework import Watch
from gradlab.engines.layout import copy_of
from gradlab.engines.protocol import Op
from gradlab.engines.torch.arrays import array_of, outline_of

_NARROW = (torch.float16, torch.bfloat16, torch.float32)
_NAMES = {"local_scalar_dense": "item", "rsub": "sub", "convolution": "conv", "safe_softmax": "softmax"}
_READERS = {"to_copy", "local_scalar_dense", "item"}  # may bring a value to the host
_ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class WatchMode(TorchDispatchMode):
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self.watch = watch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watch, kwargs = self.watch, kwargs or {}
        if watch.paused:
            return func(*args, **kwargs)
        name = _name(func)
        if name == "fused_rms_norm" and args[3] is None:  # a default that would follow the lifted dtype
            args = (*args[:3], torch.finfo(torch.promote_types(args[0].dtype, torch.float32)).eps)
        if watch.lifted:
            args, kwargs = self._lift(func, name, args, kwargs)
        if not watch.listeners:
            return self._run(func, name, args, kwargs)

        values, random = flat((*args, *kwargs.values())), _draws_numbers(func, args, kwargs)
        show = outline_of if watch.outlines and not random and name not in _READERS else array_of
        operands = _arrays(values, show)
        if _parameters(func)[1] and operands and show is array_of:
            operands[0] = copy_of(operands[0])
        fused = random and "attention" in name
        state = torch.cuda.get_rng_state(args[0].device) if fused and args[0].is_cuda else None
        result = self._run(func, name, args, kwargs)
        if name in _ALLOCATORS:
            return result

        results = _arrays(flat(result), show)
        if state is not None:
            self._tell("dropout_mask", [], [_attention_mask(func, args, kwargs, state)], random=True)
        elif random and name == "native_dropout":
            self._tell("dropout_mask", [], results[1:], random=True)
            if watch.lifted or len(watch.listeners) > 1:  # a listener may have replaced the mask
                result[0].copy_(torch.ops.aten.native_dropout_backward(args[0], result[1], _kept(args[1])))
        elif random:
            # An op that draws inside a larger computation has no draw to show.
            hidden = fused or len(results) != 1 or (name == "rrelu_with_noise" and result.is_cuda)
            self._tell(name, [], [] if hidden else results, random=True)
            return result
        if name == "to_copy":
            name = "cast" if result.device == args[0].device else "to_device"
        scalars = [float(value) for value in values if type(value) in (int, float)]
        builtin = func.namespace in ("aten", "prims")
        self._tell(
            _NAMES.get(name, name),
            operands,
            results,
            scalars,
            builtin=builtin,
            view=func.is_view or name == "unsafe_view",
        )
        return result

    def _run(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if self.watch.lifted and name == "lift_fresh" and result.dtype in _NARROW:
            self.watch.met_narrow = True
            return result.double()
        if self.watch.poison is not None and name in _ALLOCATORS and result.is_floating_point():
            result.fill_(self.watch.poison)
        return result

    def _tell(self, name: str, operands: Any, results: Any, scalars: Any = (), **details: bool) -> None:
        running = torch._C._current_autograd_node()
        # Autograd numbers an op's node just before the op runs.
        node = running._sequence_nr() if running else torch._C._autograd._get_sequence_nr() - 1
        op = Op(name, self.watch.phase, operands, results, list(scalars), node, **details)
        for listener in self.watch.listeners:
            listener(op)

    def _lift(self, func: Any, name: str, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if func.is_view:  # view(dtype) reads bits; other views must keep sharing memory
            return args, kwargs

        (names, written), lift = _parameters(func), self._wide
        args = [value if key in written else lift(value) for key, value in zip(names, args, strict=False)]
        kwargs = {key: value if key in written else lift(value) for key, value in kwargs.items()}
        tensors = (value for value in flat(args) if isinstance(value, torch.Tensor))
        if not any(tensor.is_floating_point() for tensor in tensors) and _makes_floats(
            func, name, args, kwargs
        ):
            self.watch.met_narrow = True
            if "dtype" in names:
                kwargs["dtype"] = torch.float64
            else:
                args = [value.double() if isinstance(value, torch.Tensor) else value for value in args]
        return args, kwargs

    def _wide(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            wide: Any = value.double() if value.dtype in _NARROW else value
        elif isinstance(value, (list, tuple)):
            return [self._wide(item) for item in value]
        elif isinstance(value, torch.dtype):
            wide = torch.float64 if value in _NARROW else value
        else:
            wide = self.watch.constants.get(value, value) if isinstance(value, float) else value
        self.watch.met_narrow |= wide is not value
        return wide


@cache
def _name(func: Any) -> str:
    return func.overloadpacket.__name__.strip("_")


@cache
def _parameters(func: Any) -> tuple[list[str], set[str]]:
    """Their names, and those that the op writes to."""
    schema = func._schema.arguments
    return [it.name for it in schema], {it.name for it in schema if it.alias_info and it.alias_info.is_write}


def _makes_floats(func: Any, name: str, args: Any, kwargs: Any) -> bool:
    """Whether an op without float operands would return the default float type."""
    if kwargs.get("dtype") is not None or func._schema.is_mutable:
        return False
    has_float = any(isinstance(value, float) for value in args)
    if name in ("arange", "full"):
        return has_float
    if name in ("mul", "add", "sub", "rsub", "pow"):
        return has_float and all(
            v.dtype != torch.bool or name == "mul" for v in args if isinstance(v, torch.Tensor)
        )
    if name == "div":
        return kwargs.get("rounding_mode") is None
    factories = ("zeros", "ones", "empty", "eye", "linspace", "logspace", "rand", "randn", "scalar_tensor")
    return name in factories or name in ("sin", "cos", "exp", "log", "sqrt", "rsqrt", "reciprocal")


def _draws_numbers(func: Any, args: Any, kwargs: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return False
    schema = func._schema.arguments
    given = {it.name: it.default_value for it in schema}
    given |= dict(zip((it.name for it in schema), args, strict=False)) | kwargs
    switches = [given[key] for key in ("dropout_p", "dropout", "train", "training") if key in given]
    return all(switch is None or switch for switch in switches)


def _kept(probability: float) -> float:
    return 1 / (1 - probability) if probability < 1 else 0.0


def _attention_mask(func: Any, args: Any, kwargs: Any, state: torch.Tensor) -> Any:
    """The dropout mask that a fused attention drew: run it again from `state` on one-hot values."""
    query, key, value = args[:3]
    after, columns = torch.cuda.get_rng_state(query.device), []
    keys, width = value.shape[-2:]
    for start in range(0, keys, width):
        probe = torch.zeros_like(value)
        probe.diagonal(-start, -2, -1).fill_(1)
        torch.cuda.set_rng_state(state, query.device)
        columns.append(
            func(torch.zeros_like(query), torch.zeros_like(key), probe, *args[3:], **kwargs)[0] != 0
        )
    torch.cuda.set_rng_state(after, query.device)
    return array_of(torch.cat(columns, -1)[..., :keys])


def flat(value: Any) -> list[Any]:
    if not isinstance(value, (list, tuple)):
        return [value]
    items: list[Any] = []
    for item in value:
        items += flat(item) if isinstance(item, (list, tuple)) else (item,)
    return items


def _arrays(values: Any, show: Callable[[torch.Tensor], Any]) -> list[Any]:
    arrays = (show(value) for value in values if isinstance(value, torch.Tensor))
    return [array for array in arrays if array is not None]
