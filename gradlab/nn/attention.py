"""Multi-head attention. Scores, softmax and the weighted sum stay in float32 for a half-precision input."""

import math
from typing import Any

import numpy as np

from gradlab.autograd import Tensor, broadcast_to, concatenate, pad, randn, where, zeros
from gradlab.autograd.checks import DTypeError, ShapeError
from gradlab.backend.devices import to_device
from gradlab.backend.dtypes import is_float, widened
from gradlab.nn.arguments import uniform, whole, within
from gradlab.nn.basic import Linear, dropout, linear
from gradlab.nn.module import Module, Parameter


class MultiheadAttention(Module):
    """Multi-head attention, with the arguments and weight names of `torch.nn.MultiheadAttention`.

    Call it with a query, a key and a value; see `forward` for the masks.

    Args:
        embed_dim: The number of features, E. It must be divisible by `num_heads`.
        num_heads: The number of attention heads.
        dropout: The dropout probability for the attention weights, in training mode.
        bias: Whether the input and output projections have biases.
        add_bias_kv: Whether to append a learned key and value to the sequence.
        add_zero_attn: Whether to append a key and value of zeros to the sequence.
        kdim: The number of features in a key. By default, `embed_dim`.
        vdim: The number of features in a value. By default, `embed_dim`.
        batch_first: Whether inputs have shape (N, L, E) instead of (L, N, E).
        device: Where the weights are created. By default, the CPU.
        dtype: The dtype of the weights. By default, float32.

    Example:
        >>> x = gl.randn(2, 5, 8)
        >>> output, weights = nn.MultiheadAttention(8, 2, batch_first=True)(x, x, x)
        >>> output.shape, weights.shape
        ((2, 5, 8), (2, 5, 5))
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if whole("embed_dim", embed_dim) % whole("num_heads", num_heads):
            raise ValueError(f"embed_dim ({embed_dim}) must be divisible by num_heads ({num_heads}).")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = whole("kdim", kdim or embed_dim), whole("vdim", vdim or embed_dim)
        self.dropout, self.batch_first = within("dropout", dropout, 0, 1), batch_first
        self.add_bias_kv, self.add_zero_attn = add_bias_kv, add_zero_attn

        packed = self.kdim == self.vdim == embed_dim
        self.register_parameter("in_proj_weight", _xavier(3 * embed_dim, embed_dim) if packed else None)
        for name, width in zip("qkv", (embed_dim, self.kdim, self.vdim), strict=True):
            self.register_parameter(f"{name}_proj_weight", None if packed else _xavier(embed_dim, width))
        self.register_parameter("in_proj_bias", Parameter(zeros(3 * embed_dim)) if bias else None)
        for name in ("bias_k", "bias_v"):
            self.register_parameter(
                name, Parameter(randn(1, 1, embed_dim) / embed_dim**0.5) if add_bias_kv else None
            )
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        if bias:
            self.out_proj.bias.data[...] = 0
        self.to(device=device, dtype=dtype)

    @property
    def bias(self) -> bool:
        return self.in_proj_bias is not None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Attend from the L positions of `query` to the S positions of `key` and `value`.

        Args:
            key_padding_mask: Of shape (N, S). True hides a key; a float mask is added to the scores.
            need_weights: Whether to return the attention weights.
            attn_mask: Of shape (L, S) or (N * num_heads, L, S), with the same meaning.
            average_attn_weights: Whether the returned weights are averaged over the heads.
            is_causal: Whether to hide later positions. Ignored if `attn_mask` is given.

        Returns:
            The output, in the shape of `query`, and the attention weights or None.
        """
        if not query.ndim == key.ndim == value.ndim in (2, 3) or key.shape[:-1] != value.shape[:-1]:
            layout = "(N, L, E)" if self.batch_first else "(L, N, E)"
            raise ShapeError(
                f"Expected a query, key and value of shape {layout} or (L, E), with as many keys as values, "
                f"not {query.shape}, {key.shape} and {value.shape}."
            )
        q, k, v = (self._project(x, part) for part, x in enumerate((query, key, value)))
        dtype, (batch, length, _), sources = q.dtype, q.shape, k.shape[1]
        k, v = self._extend(k, self.bias_k), self._extend(v, self.bias_v)
        q, k, v = (
            x.astype(widened(dtype)).reshape(*x.shape[:2], self.num_heads, self.head_dim).swapaxes(1, 2)
            for x in (q, k, v)
        )
        scores = (q * self.head_dim**-0.5) @ k.mT

        if is_causal and attn_mask is None:
            attn_mask = to_device(~np.tri(length, sources, dtype=bool), scores.device)
        if attn_mask is not None:
            _check_mask("attn_mask", attn_mask, (length, sources), (batch * self.num_heads, length, sources))
            heads = self.num_heads if attn_mask.ndim == 3 else 1
            scores = _masked(scores, attn_mask.reshape(-1, heads, length, sources))
        if key_padding_mask is not None:
            _check_mask("key_padding_mask", key_padding_mask, (batch, sources)[3 - query.ndim :])
            scores = _masked(scores, key_padding_mask.reshape(batch, 1, 1, sources))

        weights = dropout(scores.softmax(), self.dropout, self.training)
        mixed = (weights @ v).astype(dtype).swapaxes(1, 2).reshape(batch, length, self.embed_dim)
        output = self.out_proj(
            mixed[0] if query.ndim == 2 else mixed if self.batch_first else mixed.swapaxes(0, 1)
        )
        if not need_weights:
            return output, None
        weights = (weights.mean(1) if average_attn_weights else weights).astype(dtype)
        return output, weights[0] if query.ndim == 2 else weights

    def _project(self, x: Tensor, part: int) -> Tensor:
        """The queries (part 0), keys (1) or values (2), batch first."""
        rows = slice(part * self.embed_dim, (part + 1) * self.embed_dim)
        packed = self.in_proj_weight is not None
        weight = self.in_proj_weight[rows] if packed else getattr(self, f"{'qkv'[part]}_proj_weight")
        y = linear(x, weight, self.in_proj_bias[rows] if self.bias else None)
        return y[None] if y.ndim == 2 else y if self.batch_first else y.swapaxes(0, 1)

    def _extend(self, x: Tensor, learned: Tensor | None) -> Tensor:
        if learned is not None:
            x = concatenate([x, broadcast_to(learned, len(x), 1, self.embed_dim)], 1)
        return pad(x, [(0, 0), (0, 1), (0, 0)]) if self.add_zero_attn else x

    def extra_repr(self) -> str:
        text = super().extra_repr() + ("" if self.bias else ", bias=False")
        return text.replace(f", kdim={self.embed_dim}, vdim={self.embed_dim}", "")


class SelfAttention(MultiheadAttention):
    """Attention of an (N, L, E) input to itself. It takes and returns one tensor, so it fits in a `Chain`.

    Args:
        embed_dim: The number of features, E. It must be divisible by `num_heads`.
        num_heads: The number of attention heads.
        dropout: The dropout probability for the attention weights, in training mode.
        bias: Whether the input and output projections have biases.
        is_causal: Whether each position sees only itself and earlier positions.
        device: Where the weights are created. By default, the CPU.
        dtype: The dtype of the weights. By default, float32.

    Example:
        >>> nn.SelfAttention(8, 2, is_causal=True)(gl.randn(2, 5, 8)).shape
        (2, 5, 8)
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        is_causal: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(embed_dim, num_heads, dropout, bias, batch_first=True, device=device, dtype=dtype)
        self.is_causal = is_causal

    def forward(  # type: ignore[override]
        self, x: Tensor, *, key_padding_mask: Tensor | None = None, attn_mask: Tensor | None = None
    ) -> Tensor:
        """Attend from `x` to itself. The masks are those of `MultiheadAttention.forward`."""
        return super().forward(
            x, x, x, key_padding_mask, need_weights=False, attn_mask=attn_mask, is_causal=self.is_causal
        )[0]


def _xavier(rows: int, columns: int) -> Parameter:
    return uniform((rows, columns), math.sqrt(6 / (rows + columns)))


def _check_mask(name: str, mask: Tensor, *shapes: tuple[int, ...]) -> None:
    if mask.shape not in shapes:
        raise ShapeError(f"{name} must have shape {' or '.join(map(str, shapes))}, not {mask.shape}.")
    if mask.dtype != bool and not is_float(mask.dtype):
        raise DTypeError(f"{name} must be boolean (True hides a key) or float (added), not {mask.dtype}.")


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    if added := scores.shape[-1] - mask.shape[-1]:  # the learned and zero keys are never hidden
        mask = pad(mask, [(0, 0)] * 3 + [(0, added)])
    return where(mask, -math.inf, scores) if mask.dtype == bool else scores + mask
