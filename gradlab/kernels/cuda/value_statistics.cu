// Each block summarises its share of a tensor, in float64. Settings: its type VALUE, RESIDENT.
#define T double
#include "gather.cuh"

constexpr int EXPONENTS = 2048;

struct Values { double squares = 0, largest = 0, nans = 0; };

INLINE Values merge(Values a, Values b) {
    return {a.squares + b.squares, fmax(a.largest, b.largest), a.nans + b.nans};
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
value_statistics(Index size, Values* of_block, const VALUE* values, unsigned long long* exponents) {
    __shared__ unsigned counts[EXPONENTS];  // integers add up alike in any order
    for (int i = threadIdx.x; i < EXPONENTS; i += THREADS) counts[i] = 0;
    __syncthreads();

    Values mine;
    auto add = [&](auto pack) {
        UNROLL for (int i = 0; i < decltype(pack)::SIZE; ++i) {
            double magnitude = fabs(double(pack[i]));
            int exponent = __double_as_longlong(magnitude) >> 52 & (EXPONENTS - 1);
            atomicAdd(counts + exponent, 1);
            if (exponent == EXPONENTS - 1) mine.nans += isnan(magnitude), magnitude = 0;
            mine.squares += magnitude * magnitude;
            if (magnitude > mine.largest) mine.largest = magnitude;
        }
    };
    gather(size, add, values);
    mine = BlockReducer()(mine, THREADS);
    if (threadIdx.x == 0) of_block[blockIdx.x] = mine;

    __syncthreads();
    for (int i = threadIdx.x; i < EXPONENTS; i += THREADS)
        if (counts[i]) atomicAdd(exponents + i, (unsigned long long)counts[i]);
}
