// Each block's sum of squares, which is finite if its values are (below 1e154). Settings: THREADS, SPAN.
#include "tensor_table.cuh"

template <class Sum, class A> INLINE Sum squares(const A* x, int size) {
    constexpr int N = 16 / sizeof(A);
    const int whole = Index(x) % 16 ? 0 : size / N * N;
    Sum sum = 0;
    _Pragma("unroll 4") for (int i = N * threadIdx.x; i < whole; i += N * THREADS) {
        const Pack<A, N> pack = load<N>(x + i);
        UNROLL for (int k = 0; k < N; ++k) sum += Sum(pack[k]) * Sum(pack[k]);
    }
    for (int i = whole + threadIdx.x; i < size; i += THREADS) sum += Sum(widen(x[i])) * Sum(widen(x[i]));
    return sum;
}

// Most cards are slow in float64, so it is used only where float32 overflows.
template <class A> INLINE double squares(Row span) {
    const A* x = reinterpret_cast<const A*>(span.address);
    const int size = span.bytes / sizeof(A);
    const double sum = squares<decltype(widen(A()))>(x, size);
    return isinf(sum) ? squares<double>(x, size) : sum;
}

extern "C" __global__ void __launch_bounds__(THREADS) sum_squares(const Row* table, Index count, double* sums) {
    const Row span = span_of(table, count);
    double sum = span.type == FLOAT    ? squares<float>(span)
                 : span.type == HALF   ? squares<Half>(span)
                 : span.type == BFLOAT ? squares<Bfloat>(span)
                                       : squares<double>(span);
    __shared__ double of_warp[THREADS / 32];
    UNROLL for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x) return;
    for (int warp = 1; warp < THREADS / 32; ++warp) sum += of_warp[warp];
    sums[blockIdx.x] = sum;
}
