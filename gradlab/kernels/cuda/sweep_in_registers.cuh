// A team of LANES threads within one block reads a set, reduces it and writes it from the same registers.
// With PERSISTENT a team goes on to further sets, which it fetches ahead into L2.
#pragma once
#include "tiles.cuh"

template <class Kernel, int N> INLINE void sweep(Kernel& op, Inputs<N> inputs, const Tiling& tiling, void*) {
    constexpr int TEAMS = THREADS / LANES;
    const Index first = Index(blockIdx.x) * TEAMS, stride = Index(gridDim.x) * TEAMS;
    auto place_in = [&](Index turn) {
        return locate(tiling, first + turn * stride + threadIdx.x / LANES, threadIdx.x % LANES);
    };
    BlockReducer reduce;
    op.given = op.fetch(place_in(0));

    // The teams of a block meet at its barriers, so all go on while the first has work.
    for (unsigned turn = 0; PERSISTENT ? first + turn * stride < tiling.sets : turn == 0; ++turn) {
        Place place = place_in(turn), next = place_in(turn + 1);
        Tile tiles[N];
        inputs.read(place, tiles);
        op.anticipate(place);
        if (PERSISTENT) inputs.prefetch(next);
        typename Kernel::Summary total[1];
        op.read(place, tiles);
        op.summarise(place, total);
        auto given_next = op.fetch(next);
        total[0] = reduce(total[0], LANES);
        op.finish(place, total);
        op.write(place);
        op.given = given_next;
    }
    op.conclude(place_in(0), blockIdx.x);
}
