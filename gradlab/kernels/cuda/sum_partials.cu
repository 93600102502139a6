// Sums pairs laid out as (outer, channels, inner) into dbias and dweight.
// Settings: the types PARTIAL and PARAMETER, THREADS.
#define T double
#include "reduce.cuh"

// A block takes `width` channels, a power of two.
extern "C" __global__ void __launch_bounds__(THREADS)
sum_partials(PARAMETER* dweight, PARAMETER* dbias, const PARTIAL* __restrict__ partials, Index outer,
             Index channels, Index inner, int width) {
    Index channel = Index(blockIdx.x) * width + threadIdx.x % width;
    Sums sums[1];
    auto add = [&](Index index) {
        auto pair = load<2>(partials + 2 * index);
        sums[0] = merge(sums[0], {pair[0], pair[1]});
    };
    int first = threadIdx.x / width, stride = THREADS / width;
    if (channel < channels && inner == 1) {
        _Pragma("unroll 8") for (Index k = first; k < outer; k += stride) add(k * channels + channel);
    } else if (channel < channels) {
        _Pragma("unroll 2") for (Index k = first; k < outer * inner; k += stride)
            add((k / inner * channels + channel) * inner + k % inner);
    }
    reduce_strided(sums, width);
    if (threadIdx.x >= width || channel >= channels) return;
    if (dweight) dweight[channel] = convert<PARAMETER>(sums[0].weighted);
    if (dbias) dbias[channel] = convert<PARAMETER>(sums[0].plain);
}
