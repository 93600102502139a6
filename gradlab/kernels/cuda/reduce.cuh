// Reductions across a warp and a block, always in the same order.
//
// A summary is a struct of Wide words. Its default value stands for no elements, and merge(a, b) joins two.
#pragma once
#include "math.cuh"

template <class Summary> constexpr int WORDS = sizeof(Summary) / sizeof(Wide);
template <class Summary> INLINE Wide* words(Summary& summary) { return reinterpret_cast<Wide*>(&summary); }

struct Sums { Wide plain = 0, weighted = 0; };

INLINE Sums merge(Sums a, Sums b) { return {a.plain + b.plain, a.weighted + b.weighted}; }

// The summary of the lane whose number differs in these bits.
template <class Summary> INLINE Summary shuffle(Summary mine, int bits) {
    UNROLL for (int k = 0; k < WORDS<Summary>; ++k) words(mine)[k] = __shfl_xor_sync(~0u, words(mine)[k], bits);
    return mine;
}

// `lanes` is a power of two. Each run of that many neighbouring threads gets its own total.
template <class Summary> INLINE Summary reduce_warp(Summary mine, int lanes) {
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        if (distance >= lanes) break;
        mine = merge(mine, shuffle(mine, distance));
    }
    if (lanes > 1 && !is_same<Summary, Sums>)  // merge(a, b) and merge(b, a) may round apart
        UNROLL for (int k = 0; k < WORDS<Summary>; ++k)
            words(mine)[k] = __shfl_sync(~0u, words(mine)[k], 0, min(lanes, 32));
    return mine;
}

// The same, for runs as long as the block.
struct BlockReducer {
    int turn = 0;  // two buffers in turn need only one barrier for each reduction

    template <class Summary> INLINE Summary operator()(Summary mine, int lanes) {
        mine = reduce_warp(mine, lanes);
        if (lanes <= 32) return mine;
        __shared__ Wide buffers[2][THREADS / 32][WORDS<Summary>];
        Summary* of_warp = reinterpret_cast<Summary*>(buffers[turn ^= 1]);
        int warp = threadIdx.x / 32, others = lanes / 32 - 1;
        if (threadIdx.x % 32 == 0) of_warp[warp] = mine;
        __syncthreads();
        return reduce_warp(of_warp[(warp & ~others) + (threadIdx.x & others)], lanes / 32);
    }
};

// Joins the threads that lie `period` apart, a power of two. The first `period` threads get the totals.
template <class Summary, int N> INLINE void reduce_strided(Summary (&mine)[N], int period) {
    __shared__ Wide buffer[N * THREADS][WORDS<Summary>];
    Summary* of_thread = reinterpret_cast<Summary*>(buffer) + threadIdx.x;
    ROLLED for (int half = THREADS / 2; half >= period; half /= 2) {
        if (threadIdx.x >= half && threadIdx.x < 2 * half)
            UNROLL for (int i = 0; i < N; ++i) of_thread[i * THREADS] = mine[i];
        __syncthreads();
        if (threadIdx.x < half)
            UNROLL for (int i = 0; i < N; ++i) mine[i] = merge(mine[i], of_thread[i * THREADS + half]);
    }
    __syncthreads();
}
