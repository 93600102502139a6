"""An RMSNorm written in Triton, with the mistakes that such kernels have."""

import torch
import triton
import triton.language as tl


@triton.jit
def forward_kernel(x, y, scales, width, BLOCK: tl.constexpr, WIDEN: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * width + columns, columns < width, other=0.0)
    if WIDEN:
        values = values.to(tl.float32)
    scale = tl.rsqrt(tl.sum((values * values).to(tl.float32), 0) / width + 1e-5)
    tl.store(scales + row, scale)
    tl.store(y + row * width + columns, values * scale, columns < width)


@triton.jit
def backward_kernel(x, dy, dx, scales, width, count, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    scale = tl.load(scales + row)
    y = tl.load(x + row * width + columns, columns < width, other=0.0).to(tl.float32) * scale
    grad = tl.load(dy + row * width + columns, columns < width, other=0.0).to(tl.float32)
    tl.store(dx + row * width + columns, (grad - y * tl.sum(grad * y, 0) / count) * scale, columns < width)


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault):
        x, (rows, width) = x.contiguous(), x.shape
        y, scales = torch.empty_like(x), torch.empty(rows, dtype=torch.float32, device=x.device)
        ctx.block, ctx.fault = triton.next_power_of_2(width), fault
        forward_kernel[rows - (fault == "short grid"),](
            x, y, scales, width, ctx.block, fault != "narrow squares"
        )
        ctx.save_for_backward(x, scales)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, scales = ctx.saved_tensors
        dx, (rows, width) = torch.empty_like(x), x.shape
        count = ctx.block if ctx.fault == "padded count" else width
        backward_kernel[rows,](x, dy.contiguous(), dx, scales, width, count, ctx.block)
        return dx, None


class RMSNorm(torch.nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        return Normalise.apply(x, self.fault)
