"""One small pass through every kernel and method, with each array in an allocation of its own.

compute-sanitizer python -m tests.kernels.sanitize
"""

import cupy
import numpy as np

from gradlab.backend.dtypes import bfloat16
from gradlab.kernels.activations import Activation, activate, activate_backward
from gradlab.kernels.cast import cast
from gradlab.kernels.norms import Norm, normalize, normalize_backward, update_running
from gradlab.kernels.softmax import softmax, softmax_backward
from gradlab.stats.array_stats import examine
from gradlab.stats.statistics import pair_statistics, value_statistics
from gradlab.stats.statistics_gpu import bits_differ

SILU = Activation("silu")
CASES = [
    ("layer", 1, (301, 7)),
    ("layer", 1, (8, 1024)),
    ("layer", 1, (3, 40_008)),
    ("rms", 1, (3, 40_001)),
    ("group", 2, (5, 6, 49)),
    ("group", 2, (40, 6, 9000)),
    ("instance", 1, (2, 3, 40_001)),
    ("batch", 1, (33, 3, 3136)),
    ("batch", 1, (200, 3, 3136)),
    ("batch", 1, (301, 36)),
    ("batch", 1, (4501, 512)),
    ("batch", 1, (103, 251, 49)),
    ("batch", 1, (150_001, 7)),
    ("group", 2, (3, 62, 1089)),
]


def draw(shape):
    return cast(cupy.asarray(np.random.default_rng(0).standard_normal(shape, np.float32)), bfloat16)


if __name__ == "__main__":
    # The pool would hide a read past the end. A ragged pack is read whole, which its alignment makes safe.
    cupy.cuda.set_allocator(lambda size: cupy.cuda.MemoryPointer(cupy.cuda.Memory(size + -size % 16), 0))
    for kind, size, shape in CASES:
        norm, x, weight = Norm(kind, 1e-5, size, SILU), draw(shape), draw(shape[1])
        y, stats = normalize(x, weight, weight, norm)
        results = [y, *normalize_backward(x, y, weight, weight, norm, stats)]
        if kind == "batch":
            update_running(draw(shape[1]), draw(shape[1]), stats, 0.1)
        if kind == "rms":
            results += [
                softmax_backward(softmax(x, -1), x, -1),
                activate_backward(activate(x, SILU), x, SILU),
            ]
        assert all(pair_statistics(a, a).count == a.size and not value_statistics(a).nans for a in results)
        assert examine(x, y).pair.count == x.size and bits_differ([(x, y), (x, x)]) == [True, False]
    print(f"Ran {len(CASES)} cases.")
