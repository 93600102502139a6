"""Where, and in which precision, one side of a comparison runs."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from gradlab.backend.devices import ACCELERATORS, as_device, best_device
from gradlab.backend.dtypes import as_float


@dataclass(frozen=True)
class Config:
    """The device and precision of one side of a comparison.

    It only describes a run, so it may name a GPU that this machine does not have. Wherever a `Config` is
    accepted, so is a string such as "cuda/float16".

    Args:
        device: "cpu", "cuda" or "cuda:1". A PyTorch model can also use "mps" or "xpu".
        dtype: "float64", "float32", "float16" or "bfloat16".
        autocast: The half-precision dtype for PyTorch's autocast. The weights stay in `dtype`.
        tf32: Whether float32 matrix products on the GPU may use TF32. None keeps the framework's setting.
        loss_scale: Multiplies the loss before backward. Reports show the scaled gradients.
        layers: A different dtype for some layers, by name. Their outputs are cast back to `dtype`.
        keep_wide: The names in `layers` whose outputs are not cast back, because they would overflow.

    Example:
        >>> print(gl.Config("cuda", "float16", loss_scale=1024))
        cuda/float16 (loss scale 1024)
    """

    device: str = "cpu"
    dtype: str = "float32"
    _: KW_ONLY
    autocast: str | None = None
    tf32: bool | None = None
    loss_scale: float = 1.0
    layers: Mapping[str, str] = field(default_factory=dict, hash=False)
    keep_wide: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        clean: dict[str, Any] = {
            "device": as_device(self.device),
            "dtype": as_float(self.dtype).name,
            "loss_scale": 1.0 if self.loss_scale is None else float(self.loss_scale),
            "layers": {str(name): as_float(dtype).name for name, dtype in self.layers.items()},
            "keep_wide": tuple(sorted(self.keep_wide)),
            "autocast": None,
        }
        if self.autocast is True:
            # As people write it: Config("cuda", "bfloat16", autocast=True) keeps float32 weights.
            default = "bfloat16" if clean["device"] == "cpu" else "float16"
            half = clean["dtype"] if clean["dtype"].endswith("16") else default
            clean |= {"autocast": half, "dtype": "float32"}
        elif self.autocast:
            clean["autocast"] = as_float(self.autocast).name
        for name, value in clean.items():
            object.__setattr__(self, name, value)

        if self.autocast not in (None, "float16", "bfloat16"):
            raise ValueError(f"autocast must be 'float16' or 'bfloat16', not {self.autocast!r}.")
        if self.autocast and self.dtype == "float64":
            raise ValueError("Autocast has no effect on float64. Use dtype='float32' with autocast.")
        if not 0 < self.loss_scale < math.inf:
            raise ValueError(f"loss_scale must be a positive number, such as 1024, not {self.loss_scale}.")
        if strays := set(self.keep_wide) - set(self.layers):
            raise ValueError(f"keep_wide names {sorted(strays)}. Give each a dtype in `layers` too.")

    @classmethod
    def parse(cls, spec: Any, *, device: str | None = None, dtype: str = "float32") -> "Config":
        """Return the `Config` for a `spec` such as "cuda/float16".

        If `spec` is only "cuda" or only "float16", `dtype` or `device` supplies the other part.
        """
        if isinstance(spec, Config):
            return spec
        if type(spec).__module__ == "torch":  # a dtype or a device
            spec = str(spec)
        elif isinstance(spec, np.dtype | type) and np.dtype(spec).kind != "O":
            spec = np.dtype(spec).name
        if not isinstance(spec, str):
            raise TypeError(f"Expected a gl.Config or a string such as 'cuda/float16', not {spec!r}.")
        first, slash, second = spec.partition("/")
        if slash:
            return cls(first, second)
        if first.strip().lower().startswith(("cpu", "gpu", *ACCELERATORS)):
            return cls(first, dtype)
        try:
            dtype = as_float(first).name
        except ValueError:
            raise ValueError(
                f"Cannot read {spec!r} as a device or a dtype. Write 'cpu/float32' or 'cuda/float16'."
            ) from None
        return cls(device or best_device(), dtype)

    def layer_dtype(self, layer: str) -> str | None:
        """Return the dtype that `layers` gives this `layer` or its nearest parent, or None."""
        while layer not in self.layers and layer not in ("", "loss"):
            layer = layer.rpartition(".")[0]
        return self.layers.get(layer)

    def __str__(self) -> str:
        extras = [
            f"autocast {self.autocast}" if self.autocast else "",
            "TF32" if self.tf32 else "",
            f"loss scale {self.loss_scale:g}" if self.loss_scale != 1 else "",
            f"{len(self.layers)} layer(s) in another dtype" if self.layers else "",
        ]
        details = ", ".join(filter(None, extras))
        return f"{self.device}/{self.dtype}" + (f" ({details})" if details else "")
