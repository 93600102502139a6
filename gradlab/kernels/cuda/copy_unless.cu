// Copies tensors to a flat buffer, or `back`, unless `*flag` is finite. With no flag it always copies.
// Settings: THREADS, SPAN.
#include "tensor_table.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
copy_unless(const Row* table, Index count, char* flat, Index back, const double* flag) {
    if (flag && isfinite(*flag)) return;
    const Row span = span_of(table, count);
    char *live = reinterpret_cast<char*>(span.address), *kept = flat + span.offset;
    const char* __restrict__ from = back ? kept : live;
    char* __restrict__ to = back ? live : kept;
    const Index whole = (Index(from) | Index(to)) % 16 ? 0 : span.bytes / 16 * 16;
    _Pragma("unroll 4") for (Index i = 16 * threadIdx.x; i < whole; i += 16 * THREADS) store(to + i, load<16>(from + i));
    for (Index i = whole + threadIdx.x; i < span.bytes; i += THREADS) to[i] = from[i];
}
