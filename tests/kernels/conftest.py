import pytest

from gradlab.backend import cuda
from gradlab.backend.devices import why_no_gpu
from gradlab.backend.dtypes import FLOATS

GUARD = 512  # bytes on each side of an allocation


@pytest.fixture(params=FLOATS, ids=str)
def dtype(request):
    return request.param


@pytest.fixture(
    params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "small-sm75"))]
)
def any_card(request, monkeypatch):
    """A device. "small-sm75" runs the oldest card's code on two processors, so sets take many rounds."""
    if request.param == "small-sm75":
        monkeypatch.setattr(cuda, "current_card", lambda: cuda.Card(75, 2, 65536))
        return "cuda"
    return request.param


@pytest.fixture(autouse=True)
def poisoned_memory(request):
    """On the GPU every new array starts as NaN, between two guards that must stay untouched."""
    if not request.node.get_closest_marker("gpu") or why_no_gpu():
        yield
        return
    import cupy

    blocks = []

    def allocate(size):
        memory = cupy.get_default_memory_pool().malloc(size + 2 * GUARD)
        memory.memset_async(0xFF, size + 2 * GUARD)
        if size < 1 << 26:  # larger ones must be free to go
            blocks.append(cupy.ndarray(size + 2 * GUARD, "u1", memory))
        return memory + GUARD

    with cupy.cuda.using_allocator(allocate):
        yield
    for block in blocks:
        assert (block[:GUARD].get() == 0xFF).all() and (block[-GUARD:].get() == 0xFF).all()
