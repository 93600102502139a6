// For sets of any size on any card, at the price of reading them twice. The kernel is launched three times:
// blocks summarise their parts, the parts are joined if there are several, and the results are written.
#pragma once
#include "tiles.cuh"

enum { SUMMARISE, JOIN, WRITE };

// Numbers the columns so that those of one set are neighbours.
INLINE Index unfolded(const Tiling& t, Index column) {
    if (!FOLDED) return column;
    const unsigned positions = t.positions, groups = t.groups, plane = unsigned(column) / positions;
    const unsigned each = unsigned(t.length * VEC) / groups;
    return plane % groups * each + plane / groups * positions + unsigned(column) % positions;
}

template <class Kernel, int N>
INLINE void sweep(Kernel& op, Inputs<N> inputs, const Tiling& tiling, void* mail) {
    using Summary = typename Kernel::Summary;
    const Index columns = tiling.length * VEC, sets = FOLDED ? tiling.groups : LAYOUT == COLUMNS ? columns : tiling.sets;
    const unsigned blocks = tiling.blocks, teams = gridDim.x / blocks;
    Summary *totals = static_cast<Summary*>(mail), *parts = blocks == 1 && !FOLDED ? totals : totals + sets;
    BlockReducer reduce;

    if (tiling.phase == JOIN) {
        const int lanes = tiling.lanes;
        Index set = Index(blockIdx.x) * (THREADS / lanes) + threadIdx.x / lanes;
        Summary total;
        if (set < sets) _Pragma("unroll 4") for (unsigned i = threadIdx.x % lanes; i < blocks; i += lanes)
            total = merge(total, parts[set * blocks + i]);
        total = reduce(total, lanes);
        if (set < sets && threadIdx.x % lanes == 0) totals[set] = total;
        return;
    }

    // Blocks follow the order of memory, and write in the reverse, starting with what is still in L2.
    const unsigned index = tiling.phase == WRITE ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const unsigned team = LAYOUT == COLUMNS ? index % teams : index / blocks;
    const unsigned block = LAYOUT == COLUMNS ? index / teams : index % blocks;
    auto place_in = [&](Index set, Index tile) { return locate(tiling, set, tile * THREADS + threadIdx.x); };
    Tile tiles[N];

    if (tiling.phase == WRITE) {
        Place place = place_in(team, block);
        Summary total[SETS_HELD];
        inputs.read(place, tiles);
        op.given = op.fetch(place);
        if (mail) FOR_SETS(i) total[i] = totals[place.set_of(i)];
        op.read(place, tiles);
        op.finish(place, total);
        op.write(place);
        return;
    }

    ROLLED for (Index set = team; set < tiling.sets; set += teams) {
        Place first = place_in(set, block);
        Summary total[SETS_HELD];
        op.given = op.fetch(first);
        // Only in COLUMNS, whose reduction is costly, does a block take several tiles of a set.
        ROLLED for (Index tile = block; tile < (LAYOUT == COLUMNS ? tiling.tiles : block + 1);
                    tile += blocks) {
            Place place = place_in(set, tile);
            inputs.read(place, tiles);
            op.read(place, tiles);
            op.summarise(place, total);
        }
        if constexpr (LAYOUT == COLUMNS) reduce_strided(total, STRIP);
        else total[0] = reduce(total[0], THREADS);
        if (threadIdx.x < (LAYOUT == COLUMNS ? STRIP : 1) && first.set < (FOLDED ? columns : sets))
            FOR_SETS(i) parts[unfolded(tiling, first.set + i) * blocks + block] = total[i];
    }
    op.conclude(place_in(team, block), team);
}
