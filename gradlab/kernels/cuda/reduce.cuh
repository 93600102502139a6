// Reductions across a warp, a block and several blocks, always in the same order.
//
// A summary is a struct of Wide words. Its default value stands for no elements, and merge(a, b) joins two.
#pragma once
#include "math.cuh"

template <class Summary> constexpr int WORDS = sizeof(Summary) / sizeof(Wide);
template <class Summary> INLINE Wide* words(Summary& summary) { return reinterpret_cast<Wide*>(&summary); }

// `lanes` is a power of two. Each run of that many neighbouring threads gets its own total.
template <class Summary> INLINE Summary reduce_warp(Summary mine, int lanes) {
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        if (distance >= lanes) break;
        Summary other;
        UNROLL for (int k = 0; k < WORDS<Summary>; ++k)
            words(other)[k] = __shfl_xor_sync(~0u, words(mine)[k], distance);
        mine = merge(mine, other);
    }
    UNROLL for (int k = 0; k < WORDS<Summary>; ++k)  // merge(a, b) and merge(b, a) may round apart
        words(mine)[k] = __shfl_sync(~0u, words(mine)[k], 0, min(lanes, 32));
    return mine;
}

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

// Blocks pass summaries through global memory that starts as all ones. A word is its own flag, so there
// is no fence, which would wait for every store in flight.
INLINE bool is_blank(float word) { return __float_as_int(word) == -1; }
INLINE bool is_blank(double word) { return __double_as_longlong(word) == -1; }

template <class Summary> INLINE void post(Summary* box, Summary summary) {
    volatile Wide* to = words(*box);
    UNROLL for (int k = 0; k < WORDS<Summary>; ++k) {
        Wide word = words(summary)[k];
        to[k] = is_blank(word) ? Wide(__int_as_float(0x7fc00000)) : word;  // one NaN for another
    }
}

template <class Summary> INLINE Summary await(Summary* box) {
    volatile Wide* from = words(*box);
    Summary summary;
    for (bool waiting = true; waiting;) {
        waiting = false;
        UNROLL for (int k = 0; k < WORDS<Summary>; ++k) waiting |= is_blank(words(summary)[k] = from[k]);
    }
    return summary;
}

// This thread's share of `count` boxes that `lanes` threads collect together.
template <class Summary> INLINE Summary collect(Summary* boxes, int count, int lanes) {
    Summary mine;
    _Pragma("unroll 1") for (int i = threadIdx.x & (lanes - 1); i < count; i += lanes)
        mine = merge(mine, await(boxes + i));
    return mine;
}

struct Sums { Wide plain = 0, weighted = 0; };

INLINE Sums merge(Sums a, Sums b) { return {a.plain + b.plain, a.weighted + b.weighted}; }
