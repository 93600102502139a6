"""Observe every op that PyTorch dispatches, in forward and backward, and optionally lift it to float64."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from gradlab.backend.torch_bridge import FLOAT8, array_of, outline_of, shares_memory, special_dtype, tensor_of
from gradlab.frameworks.protocols import OpHooks
from gradlab.frameworks.torch.draws import draw_privately, generators
from gradlab.frameworks.torch.storage import keep_allocation
from gradlab.frameworks.torch.wide_twins import WIDE_TWINS
from gradlab.kernels.layout import copy_of
from gradlab.trace.call import Op

_WIDER = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32, *FLOAT8), torch.float64)
_WIDER |= dict.fromkeys((torch.complex32, torch.complex64), torch.complex128)
_NAMES = {"local_scalar_dense": "item", "rsub": "sub", "convolution": "conv", "safe_softmax": "softmax"}
_READERS = {"to_copy", "local_scalar_dense", "item"}  # may bring a value to the host
_RESIZES = {torch.ops.aten.resize_.default, torch.ops.aten.resize_as_.default}
_ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class OpMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Leave compiled code compiled. A run that needs to see its ops turns the compiler off."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return cls.__base__ is not TorchDispatchMode  # hiding from the compiler costs as much as an op

    def __init__(self, hooks: OpHooks) -> None:
        super().__init__()
        self.hooks = hooks

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        hooks, kwargs = self.hooks, kwargs or {}
        # Reading a tensor would invalidate a CUDA graph that is being captured.
        if hooks.paused or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            return func(*args, **kwargs)
        for value in flat((*args, *kwargs.values())) if hooks.awaited else ():
            if id(value) in hooks.awaited:
                hooks.awaited.pop(id(value))()
        if isinstance(func, torch._ops.HigherOrderOperator):
            return self._higher_order(func, args, kwargs)
        if not (hooks.lifted or hooks.listeners or hooks.poison is not None):
            return self._run(func, "", args, kwargs)
        name = _name(func)
        if name == "fused_rms_norm" and args[3] is None:  # a default that would follow the lifted dtype
            args = (*args[:3], torch.finfo(torch.promote_types(args[0].dtype, torch.float32)).eps)
        if hooks.lifted:
            args, kwargs = self._lift(func, name, args, kwargs)
        if "batch_norm" in name:  # it updates them without telling autograd
            running = (arg for key, arg in zip(_parameters(func)[0], args, strict=False) if "running" in key)
            hooks.statistics += [
                tensor for buffer in running if buffer is not None for tensor in (buffer, buffer._base)
            ]
        if hooks.names is not None and hooks.phase == "forward" and not func.is_view:
            hooks.names.append(_spelt(name, flat((*args, *kwargs.values()))))
        if not hooks.listeners or (hooks.outlines and func.is_view and name not in ("detach", "lift_fresh")):
            return self._run(func, name, args, kwargs)

        values, random = flat((*args, *kwargs.values())), _draws_numbers(func, args, kwargs)
        show = outline_of if hooks.outlines and not random and name not in _READERS else array_of
        writes = _parameters(func)[1] and show is array_of
        operands = _Shown(values, show).arrays
        if writes and operands:
            operands[0] = copy_of(operands[0])
        fused = random and "attention" in name
        state = generators(str(args[0].device))["cuda"].get_state() if fused and args[0].is_cuda else None
        result = self._run(func, name, args, kwargs)
        if name in _ALLOCATORS:
            if hooks.outlines:
                self._tell(name, [], _Shown([], show), writes=True)
            return result

        if writes:  # the op may have given an operand new memory
            operands[1:] = _Shown(values, show).arrays[1:]
        results = _Shown(flat(result), show)
        if state is not None:
            mask = _attention_mask(partial(self._run, func, name), args, kwargs, state)
            self._tell("dropout_mask", [], _Shown([mask], array_of), random=True)
        elif random and name == "native_dropout":
            self._tell("dropout_mask", [], _Shown(result[1:], show), random=True)
            if hooks.imposes:  # a listener has replaced the mask
                result[0].copy_(torch.ops.aten.native_dropout_backward(args[0], result[1], _kept(args[1])))
                results = _Shown(result, show)
        elif random:
            # An op that draws random numbers inside a larger computation does not expose them.
            hidden = fused or len(results.arrays) != 1 or (name == "rrelu_with_noise" and result.is_cuda)
            self._tell(name, [], _Shown([], show) if hidden else results, random=True)
            return result
        read = str(args[0].device) if name in ("local_scalar_dense", "item") else None
        if name == "to_copy":
            name = "cast" if result.device == args[0].device else "to_device"
            read = str(args[0].device) if result.is_cpu and name == "to_device" else None
        scalars = _scalars(values)
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        builtin = func.namespace in ("aten", "prims")
        self._tell(
            _NAMES.get(name, name),
            operands,
            results,
            scalars,
            builtin=builtin,
            host_read=read,
            writes=bool(_parameters(func)[1]),
            untracked=hooks.phase == "forward"
            and (name == "detach" or not torch.is_grad_enabled())
            and any(tensor.requires_grad for tensor in tensors),
            in_function=not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()),
            format=_format_among(flat(result)) or _format_among(tensors),
            view=func.is_view or name == "unsafe_view",
        )
        return result

    def _run(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if func in _RESIZES:
            keep_allocation(args[0].untyped_storage())
        if self.hooks.private_draws and _draws_numbers(func, args, kwargs):
            result = draw_privately(func, *args, **kwargs)
        elif self.hooks.lifted and name in WIDE_TWINS:
            self.hooks.met_narrow = True  # its backward has no float64 kernel either
            result = WIDE_TWINS[name](*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        if self.hooks.lifted and name == "lift_fresh" and result.dtype in _WIDER:
            self.hooks.met_narrow = True
            return result.to(_WIDER[result.dtype])
        if self.hooks.poison is not None and name in _ALLOCATORS and result.is_floating_point():
            result.fill_(self.hooks.poison)
        return result

    def _higher_order(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run an op that takes functions.

        The ops inside a branch are observed; any other counts as one fused op.
        """
        if func.name() == "cond":
            condition, when_true, when_false, operands = args
            _push_mode(self)
            try:
                return (when_true if condition else when_false)(*operands)
            finally:
                _pop_mode()
        if func.name() in ("run_and_save_rng_state", "run_with_rng_state"):  # a compiled checkpoint's draw
            args = [partial(_as_any_op, arg, self) if isinstance(arg, OpOverload) else arg for arg in args]
            return func(*args, **kwargs)
        if self.hooks.lifted:
            args = tuple(self._wide(arg) if isinstance(arg, torch.Tensor) else arg for arg in args)
        result = func(*args, **kwargs)
        if self.hooks.listeners:
            self._tell(func.name(), _Shown(flat(args), array_of).arrays, _Shown(flat(result), array_of))
        return result

    def _tell(self, name: str, operands: Any, results: "_Shown", scalars: Any = (), **details: Any) -> None:
        running = torch._C._current_autograd_node()
        # Autograd numbers an op's node just before the op runs.
        latest, number = torch._C._autograd._get_sequence_nr() - 1, running._sequence_nr() if running else -1
        node = number if running else latest
        op = Op(
            name, self.hooks.phase, operands, results.arrays, list(scalars), node, number, latest, **details
        )
        op.recomputed = op.phase == "backward" and torch.is_grad_enabled()
        for listener in self.hooks.listeners:
            listener(op)
        if not op.view:
            results.write_back()

    def _lift(self, func: Any, name: str, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if func.is_view:  # view(dtype) reinterprets bits; other views must keep sharing memory
            return args, kwargs

        (names, written), lift = _parameters(func), self._wide
        args = [value if key in written else lift(value) for key, value in zip(names, args, strict=False)]
        kwargs = {key: value if key in written else lift(value) for key, value in kwargs.items()}
        tensors = (value for value in flat(args) if isinstance(value, torch.Tensor))
        exact = not any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)
        if exact and _makes_floats(func, name, args, kwargs):
            self.hooks.met_narrow = True
            if "dtype" in names:
                kwargs["dtype"] = torch.float64
            else:
                args = [value.double() if isinstance(value, torch.Tensor) else value for value in args]
        return args, kwargs

    def _wide(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            wide: Any = value.to(_WIDER[value.dtype]) if value.dtype in _WIDER else value
        elif isinstance(value, (list, tuple)):
            return [self._wide(item) for item in value]
        elif isinstance(value, torch.dtype):
            wide = _WIDER.get(value, value)
        else:
            wide = self.hooks.constants.get(value, value) if isinstance(value, float) else value
        self.hooks.met_narrow |= wide is not value
        return wide


class HiddenOpMode(OpMode):
    """For a run in which the compiler is on."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return super().__torch_dispatch__(func, types, args, kwargs)


class OlderOpMode(OpMode):
    """For PyTorch releases whose compiler neither skips a mode nor removes it while tracing."""

    def __init__(self, hooks: OpHooks) -> None:
        super().__init__(hooks)
        for op in torch._ops._higher_order_ops.values():  # each wants a rule for each kind of mode
            if OlderOpMode not in op.python_key_table:
                op.py_impl(OlderOpMode)(partial(_as_any_op, op))

    @torch._disable_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch._guards.TracingContext.try_get() or torch._guards.detect_fake_mode():
            return func(*args, **kwargs or {})
        return super().__torch_dispatch__(func, types, args, kwargs)


def _as_any_op(op: Any, mode: OpMode, /, *args: Any, **kwargs: Any) -> Any:
    return mode.__torch_dispatch__(op, (), args, kwargs)


def mode_for(hooks: OpHooks, compiling: bool) -> OpMode:
    if not hasattr(TorchDispatchMode, "ignore_compile_internals"):
        return OlderOpMode(hooks)
    return (HiddenOpMode if compiling else OpMode)(hooks)


def _scalars(values: list[Any]) -> list[float]:
    return [float(value) for value in values if type(value) in (int, float)]


def _spelt(name: str, values: list[Any]) -> tuple[str, tuple[float, ...]]:
    return _NAMES.get(name, "cast" if name == "to_copy" else name), tuple(_scalars(values))


@cache
def _name(func: Any) -> str:
    return func.overloadpacket.__name__.strip("_")


@cache
def _parameters(func: Any) -> tuple[list[str], set[str]]:
    """The names of an op's parameters, and the names of those that it writes to."""
    schema = func._schema.arguments
    return [argument.name for argument in schema], {
        argument.name for argument in schema if argument.alias_info and argument.alias_info.is_write
    }


def _makes_floats(func: Any, name: str, args: Any, kwargs: Any) -> bool:
    """Whether an op without float operands would return the default float type."""
    if kwargs.get("dtype") is not None or func._schema.is_mutable:
        return False
    has_float = any(isinstance(value, float | complex) for value in args)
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


@cache
def _may_draw(func: Any) -> bool:
    """Whether the op may draw random numbers. Other libraries' attention kernels have no tag that says so."""
    foreign = func.namespace != "aten" and "dropout_p" in _parameters(func)[0]
    return foreign or torch.Tag.nondeterministic_seeded in func.tags


def _draws_numbers(func: Any, args: Any, kwargs: Any) -> bool:
    if not _may_draw(func):
        return False
    schema = func._schema.arguments
    given = {argument.name: argument.default_value for argument in schema}
    given |= dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    switches = [given[key] for key in ("dropout_p", "dropout", "train", "training") if key in given]
    return all(switch is None or switch for switch in switches)


def _format_among(values: list[Any]) -> str | None:
    narrow = (value.dtype for value in values if isinstance(value, torch.Tensor) and value.dtype in FLOAT8)
    return next((str(dtype).removeprefix("torch.") for dtype in narrow), None)


def _kept(probability: float) -> float:
    return 1 / (1 - probability) if probability < 1 else 0.0


def _attention_mask(
    run: Callable[[Any, Any], Any], args: Any, kwargs: Any, state: torch.Tensor
) -> torch.Tensor:
    """The dropout mask that a fused attention drew: run it again from `state` on one-hot values."""
    query, key, value = args[:3]
    generator = generators(str(query.device))["cuda"]
    after, columns = generator.get_state(), []
    keys, width = value.shape[-2:]
    for start in range(0, keys, width):
        probe = torch.zeros_like(value)
        probe.diagonal(-start, -2, -1).fill_(1)
        generator.set_state(state)
        columns.append(
            run((torch.zeros_like(query), torch.zeros_like(key), probe, *args[3:]), kwargs)[0] != 0
        )
    generator.set_state(after)
    return torch.cat(columns, -1)[..., :keys]


def flat(value: Any) -> list[Any]:
    if not isinstance(value, (list, tuple)):
        return [value]
    items: list[Any] = []
    for item in value:
        items += flat(item) if isinstance(item, (list, tuple)) else (item,)
    return items


class _Shown:
    """An op's tensors as a listener sees them."""

    def __init__(self, values: Any, show: Callable[[torch.Tensor], Any]) -> None:
        pairs = ((value, show(value)) for value in values if isinstance(value, torch.Tensor))
        self._pairs = [pair for pair in pairs if pair[1] is not None]
        self._whole, self.arrays = show is array_of, [array for _, array in self._pairs]

    def write_back(self) -> None:
        """A listener may have written into an array that is only a copy."""
        for tensor, array in self._pairs if self._whole else ():
            if (not shares_memory(tensor) or tensor.dtype in FLOAT8) and 0 not in tensor.stride():
                tensor.copy_(tensor_of(array, None, special_dtype(tensor)))
