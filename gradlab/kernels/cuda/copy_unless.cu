// Copies spans of memory, one for each block, unless `figures` are sound: the first at most `limit`, and the
// others below infinity. With no figures it always copies. Settings: THREADS.
#include "numbers.cuh"

struct Span { Index live, kept, bytes; };  // `kept` counts from `base`

extern "C" __global__ void __launch_bounds__(THREADS)
copy_unless(const Span* spans, char* base, Index back, const double* figures, Index count, double limit) {
    bool sound = figures && figures[0] <= limit;
    for (Index i = 1; sound && i < count; ++i) sound = isfinite(figures[i]) || figures[i] < 0;
    if (sound) return;
    const Span span = spans[blockIdx.x];
    char *live = reinterpret_cast<char*>(span.live), *kept = base + span.kept;
    const char* __restrict__ from = back ? kept : live;
    char* __restrict__ to = back ? live : kept;
    const Index whole = (Index(from) | Index(to)) % 16 ? 0 : span.bytes / 16 * 16;
    _Pragma("unroll 4") for (Index i = 16 * threadIdx.x; i < whole; i += 16 * THREADS) store(to + i, load<16>(from + i));
    for (Index i = whole + threadIdx.x; i < span.bytes; i += THREADS) to[i] = from[i];
}
