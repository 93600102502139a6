// out[i] = formula(in[i]...). Settings: THREADS in a block, PACKS for each thread, VEC elements in a pack.
#pragma once
#include "numbers.cuh"

// The ragged block at the end is slow, so it starts first. With DOWNWARDS the others follow from there, and
// so begin with what an earlier kernel left in L2.
template <bool DOWNWARDS = false, class Out, class Formula, class... In>
INLINE void elementwise(Index size, Formula formula, Out* __restrict__ out, const In* __restrict__... in) {
    constexpr int STEP = THREADS * VEC;
    unsigned block = (DOWNWARDS || !blockIdx.x ? gridDim.x - blockIdx.x : blockIdx.x) - 1;
    Index start = Index(block) * (PACKS * STEP);
    if (start + PACKS * STEP > size) {
        ROLLED for (Index i = start + threadIdx.x; i < size; i += THREADS)
            out[i] = convert<Out>(formula(widen(in[i])...));
        return;
    }
    start += threadIdx.x * VEC;
    decltype(formula(widen(*in)...)) results[PACKS][VEC];
    UNROLL for (int j = 0; j < PACKS; ++j)
        [&](auto... packs) {
            UNROLL for (int i = 0; i < VEC; ++i) results[j][i] = formula(packs[i]...);
        }(load<VEC>(in + start + j * STEP)...);
    UNROLL for (int j = 0; j < PACKS; ++j) store(out + start + j * STEP, Pack<Out, VEC>::of(results[j]));
}
