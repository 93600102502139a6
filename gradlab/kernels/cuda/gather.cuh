// Calls add(packs...) for each pack of this thread's share of the tensors. Settings: THREADS, PACKS, VEC.
#pragma once
#include "reduce.cuh"

template <class A> struct Batch {
    Pack<A, VEC> packs[PACKS];
    INLINE explicit Batch(const A* first) {
        UNROLL for (int j = 0; j < PACKS; ++j) packs[j] = load<VEC>(first + j * THREADS * VEC);
    }
};

template <class Add, class... In> INLINE void gather(Index size, Add add, const In* __restrict__... in) {
    constexpr int SPAN = THREADS * PACKS * VEC;
    Index start = Index(blockIdx.x) * SPAN;
    ROLLED for (; start + SPAN <= size; start += Index(gridDim.x) * SPAN)
        [&](auto... batches) {
            UNROLL for (int j = 0; j < PACKS; ++j) add(batches.packs[j]...);
        }(Batch<In>(in + start + threadIdx.x * VEC)...);
    ROLLED for (Index i = start + threadIdx.x; i < size; i += THREADS) add(load<1>(in + i)...);
}
