// Sums pairs laid out as (outer, channels, inner) into dbias and dweight. Settings: T, PARAMETER, THREADS.
#include "math.cuh"

// A block takes `width` channels, a power of two.
extern "C" __global__ void __launch_bounds__(THREADS)
sum_partials(PARAMETER* dweight, PARAMETER* dbias, const Wide* __restrict__ partials, Index outer, Index channels,
             Index inner, int width) {
    __shared__ double biases[THREADS], weights[THREADS];
    Index channel = Index(blockIdx.x) * width + threadIdx.x % width;
    double bias = 0, weight = 0;
    auto add = [&](Index index) {
        auto pair = load<2>(partials + 2 * index);
        bias += pair[0], weight += pair[1];
    };
    int first = threadIdx.x / width, stride = THREADS / width;
    if (channel < channels && inner == 1) {
        _Pragma("unroll 8") for (Index k = first; k < outer; k += stride) add(k * channels + channel);
    } else if (channel < channels) {
        _Pragma("unroll 2") for (Index k = first; k < outer * inner; k += stride)
            add((k / inner * channels + channel) * inner + k % inner);
    }
    for (int half = THREADS / 2; half >= width; half /= 2) {
        if (threadIdx.x >= half && threadIdx.x < 2 * half) biases[threadIdx.x] = bias, weights[threadIdx.x] = weight;
        __syncthreads();
        if (threadIdx.x < half) bias += biases[threadIdx.x + half], weight += weights[threadIdx.x + half];
    }
    if (threadIdx.x >= width || channel >= channels) return;
    if (dweight) dweight[channel] = convert<PARAMETER>(weight);
    if (dbias) dbias[channel] = convert<PARAMETER>(bias);
}
