import numpy as np
import pytest

from gradlab.kernels.cast import cast

HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16)


def test_every_float16_widens_as_in_numpy():
    x = HALVES.reshape(256, 256).T[:, ::-1]
    assert cast(x, "float32").tobytes() == x.astype(np.float32).tobytes()


@pytest.mark.parametrize("extra", [0, 65519.99, 65520, np.inf, np.nan, -1e-45])
def test_values_at_and_around_every_tie_round_as_in_numpy(extra):
    finite = np.sort(HALVES[np.isfinite(HALVES)]).astype(np.float32)
    ties = (finite[1:] + finite[:-1]) / 2
    x = np.stack([finite[1:], ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)]).T
    x[0, 0] = extra
    with np.errstate(over="ignore"):
        expected = x.astype(np.float16)
    got = cast(x, "float16")
    assert (got.tobytes(), got.strides) == (expected.tobytes(), expected.strides)
