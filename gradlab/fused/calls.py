"""The kernels as functions of PyTorch's tensors.

Where the tensors lie on a GPU just as a kernel reads them, a cached routine is launched on their addresses.
All others go to the array functions, which make the copies, name what is wrong, and have the CPU's twins.
"""

import torch
from torch import Tensor

from gradlab.fused.launchers import Spec, for_activation, for_norm, for_softmax, meta_of, norm_of
from gradlab.fused.streams import alongside, as_array, as_tensor, room, run
from gradlab.kernels import activations, norms
from gradlab.kernels import softmax as softmaxes
from gradlab.kernels.activations import IDENTITY, Activation
from gradlab.kernels.norms import Stats


def activate(x: Tensor, dy: Tensor | None, activation: Activation) -> Tensor:
    """The value, or with `dy` the gradient."""
    if x.is_cuda and (
        launcher := for_activation(meta_of(x), meta_of(dy), activation.name, activation.parameter)
    ):
        out = torch.empty_like(x)
        run(launcher, out.data_ptr(), x.data_ptr(), 0 if dy is None else dy.data_ptr())
        return out
    with alongside(x):
        if dy is None:
            return as_tensor(activations.activate(as_array(x), activation))
        return as_tensor(activations.activate_backward(as_array(x), as_array(dy), activation))


def softmax(x: Tensor, dy: Tensor | None, axis: int, log: bool) -> Tensor:
    """The value, or the gradient if `x` is the output and there is a `dy`."""
    if x.is_cuda and (launcher := for_softmax(meta_of(x), meta_of(dy), axis, log)):
        out = torch.empty_like(x)
        run(launcher, out.data_ptr(), x.data_ptr(), 0 if dy is None else dy.data_ptr())
        return out
    with alongside(x):
        if dy is None:
            return as_tensor(softmaxes.softmax(as_array(x), axis, log))
        return as_tensor(softmaxes.softmax_backward(as_array(x), as_array(dy), axis, log))


def normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    spec: Spec,
    running: tuple[Tensor, Tensor] | None,
    momentum: float | None,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """With the moments: the means stacked on the variances. With no momentum, those are `running`."""
    fixed = running is not None and momentum is None
    found = x.is_cuda and for_norm(
        meta_of(x),
        None,
        meta_of(weight),
        meta_of(bias),
        running and tuple(map(meta_of, running)),
        spec,
        fixed,
        meta_of(residual),
    )
    if not found and residual is not None:
        y, moments = normalize(
            x, weight, bias, (*spec[:3], IDENTITY.name, IDENTITY.parameter), running, momentum
        )
        return activate(y.add_(residual), None, Activation(*spec[3:])), moments
    if not found:
        with alongside(x):
            held = running and (as_array(running[0]), as_array(running[1]))
            operands = as_array(x), as_array(weight), as_array(bias)
            y, stats = norms.normalize(*operands, norm_of(spec), held if fixed else None)
            if held and momentum is not None:
                norms.update_running(*held, stats, momentum)
            return as_tensor(y), torch.stack([as_tensor(stats.mean), as_tensor(stats.var)])

    launcher, form, variances_at, count = found
    # A copy, since training may update them before this call's backward.
    moments = torch.stack(running).to(form[2]) if running and fixed else room(*form)
    y, means, update = torch.empty_like(x), moments.data_ptr(), (0, 0, 0.0, 0.0)
    if running and momentum is not None:  # the modules refuse a count of one
        update = running[0].data_ptr(), running[1].data_ptr(), momentum, count / (count - 1)
    run(
        launcher,
        x.data_ptr(),
        _at(weight),
        _at(bias),
        means,
        means + variances_at,
        y.data_ptr(),
        _at(residual),
        *update,
    )
    return y, moments


def normalize_backward(
    x: Tensor,
    dy: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    moments: Tensor,
    spec: Spec,
    fixed: bool,
) -> tuple[Tensor | None, ...]:
    found = x.is_cuda and for_norm(meta_of(x), meta_of(dy), meta_of(weight), meta_of(bias), None, spec, fixed)
    if not found:
        with alongside(dy):
            mean, var = (as_array(moment.clone()) for moment in moments)  # a view may be unaligned
            stats = Stats(mean, var, x.numel() // max(mean.size, 1), fixed)
            arrays = as_array(x), as_array(dy), as_array(weight), as_array(bias)
            return tuple(map(as_tensor, norms.normalize_backward(*arrays, norm_of(spec), stats)))
    dx, means = torch.empty_like(x), moments.data_ptr()
    dweight = None if weight is None else torch.empty_like(weight)
    dbias = None if bias is None else torch.empty_like(bias)
    operands = x.data_ptr(), _at(weight), _at(bias), means, means + found.variances_at, dy.data_ptr()
    run(found.launcher, *operands, dx.data_ptr(), _at(dweight), _at(dbias))
    return dx, dweight, dbias


def _at(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
