"""Two JAX primitives that bring values and gradients to the host, under any transformation.

`jax.debug.callback` alone would run once for each example under `vmap`, and a second time under `remat`.
A `custom_vjp` would refuse `jvp`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Receive = Callable[[Any], None]
_send, _tap = Primitive("gradlab_send"), Primitive("gradlab_tap")


def send(array: Any, receive: Receive) -> None:
    """Call `receive` each time that the array is computed. The axes that `vmap` maps come first."""
    if isinstance(array, jax.core.Tracer):
        _send.bind(array, receive=receive)
    else:
        receive(array)


def tap(array: Any, receive: Receive) -> Any:
    """Return the same array, and send its gradient to `receive`."""
    return _tap.bind(array, receive=receive)


@cache
def _callback_effects() -> Any:
    return jax.make_jaxpr(lambda: jax.debug.callback(print))().effects


def _call_back(array: Any, *, receive: Receive) -> list[Any]:
    jax.debug.callback(receive, array)
    return []


def _send_now(array: Any, *, receive: Receive) -> list[Any]:
    receive(array)
    return []


def _send_primal(primals: Any, tangents: Any, *, receive: Receive) -> tuple[list[Any], list[Any]]:
    return _send.bind(*primals, receive=receive), []


def _send_batch(arrays: Any, axes: Any, *, receive: Receive) -> tuple[list[Any], list[Any]]:
    return _send.bind(jax.numpy.moveaxis(arrays[0], axes[0], 0), receive=receive), []


def _tap_batch(arrays: Any, axes: Any, *, receive: Receive) -> tuple[Any, int]:
    tapped = tap(jax.numpy.moveaxis(arrays[0], axes[0], 0), receive)
    return jax.numpy.moveaxis(tapped, 0, axes[0]), axes[0]


def _tap_transposed(gradient: Any, _: Any, *, receive: Receive) -> list[Any]:
    _send.bind(gradient, receive=receive)
    return [gradient]


_send.multiple_results = True
_send.def_impl(_send_now)
_send.def_effectful_abstract_eval(lambda array, receive: ([], _callback_effects()))
mlir.register_lowering(_send, mlir.lower_fun(_call_back, multiple_results=True))
ad.primitive_jvps[_send] = _send_primal
batching.primitive_batchers[_send] = _send_batch

_tap.def_impl(lambda array, receive: array)
_tap.def_abstract_eval(lambda array, receive: array)
mlir.register_lowering(_tap, lambda context, array, receive: [array])
ad.deflinear2(_tap, _tap_transposed)
batching.primitive_batchers[_tap] = _tap_batch
