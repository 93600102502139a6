// Settings: the types FROM and TO.
#include "elementwise.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) cast(Index size, TO* out, const FROM* x) {
    elementwise(size, [](auto value) { return value; }, out, x);
}
