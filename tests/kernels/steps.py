"""One training step of a drop-in or of its PyTorch original."""


def step(module, x, dy):
    x = x.clone().requires_grad_()
    module.zero_grad()
    y = module(x * 1)
    y.backward(dy)
    return [y, x.grad, *(p.grad for p in module.parameters()), *module.buffers()]
