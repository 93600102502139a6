import numpy as np
import pytest

from gradlab.backend.devices import to_device
from gradlab.backend.dtypes import FLOATS
from gradlab.capture import summariser
from gradlab.stats import summary_queue
from gradlab.trace import Recording
from gradlab.trace.summaries import summarised

TENSORS = [
    ((), -1),
    ((3, 77), -1),
    ((3, 100, 1024), -1),
    ((301, 1027), -1),
    ((70_001, 3), -1),
    ((2, 72, 33, 35), 1),
    ((1001, 77), None),
    ((40, 8), None),
]


@pytest.mark.gpu
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_gpu_keeps_what_the_host_would(dtype, whole, monkeypatch):
    monkeypatch.setattr(summary_queue, "_TRAY", 1 << 17)  # so that it fills up, and some tensors exceed it
    recording, rng = Recording(""), np.random.default_rng(0)
    adder, wanted = summariser.Summariser(recording, whole), []
    for shape, axis in TENSORS:
        array = np.asarray(rng.normal(size=shape)).astype(dtype)
        if shape:
            array.flat[[0, 5, -1, 9]] = np.nan, np.inf, -np.inf, -6e4 if dtype == np.float16 else -1e9
        wanted.append(summarised(array, whole, axis))
        adder.add(to_device(array, "cuda"), axis)
    adder.finish()
    for number, (value, kept) in enumerate(wanted):
        assert vars(recording.values[number]) == vars(value) | {"rms": pytest.approx(value.rms, 1e-12)}
        got = recording.arrays[number]
        assert (got.shape, got.dtype) == (kept.shape, kept.dtype)
        np.testing.assert_allclose(got.astype(float), kept.astype(float), atol=2e-5 * (value.kept == "rows"))
