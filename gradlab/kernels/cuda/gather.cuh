// Calls add(in[i]...) for each i of this thread's share. Settings: THREADS, VEC.
#pragma once
#include "reduce.cuh"

template <class Add, class... In> INLINE void gather(Index size, Add add, const In* __restrict__... in) {
    Index thread = Index(blockIdx.x) * THREADS + threadIdx.x, step = Index(gridDim.x) * THREADS * VEC;
    Index whole = size / VEC * VEC;
    _Pragma("unroll 1") for (Index start = thread * VEC; start < whole; start += step)
        [&](auto... packs) { UNROLL for (int i = 0; i < VEC; ++i) add(packs[i]...); }(load<VEC>(in + start)...);
    if (whole + thread < size) add(widen(in[whole + thread])...);
}
