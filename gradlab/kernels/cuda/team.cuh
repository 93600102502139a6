// Which thread holds which elements. tiling.py explains the terms, and makes the plan.
// Settings: LAYOUT, THREADS, PACKS, VEC, SPLIT (a team is several blocks), STREAMED (it takes several rounds).
#pragma once
#include "reduce.cuh"

enum { ROWS, GROUPS, PLANES, COLUMNS };

struct Tiling {
    Index sets, set_stride, segments, segment_stride, length, strips, groups;
    Index lane_bits, strip_bits, blocks, rounds;
};

// One thread's share of a set in one round.
struct Place {
    Index set;        // in COLUMNS, the first of the thread's VEC sets
    Index offset;     // of its first pack in the tensor
    Index step;       // from one pack to the next
    Index parameter;  // the index of the first element's weight
    Index strip;      // numbered through the whole tensor
    int packs;        // how many of its PACKS exist
    bool leads;       // true in one thread of each set
};

constexpr int SETS_HELD = LAYOUT == COLUMNS ? VEC : 1;

struct Team {
    const Tiling& tiling;
    int lanes, blocks, block;  // threads in each block; blocks in the team; this block among them
    Index first, index, count;  // among all teams: the block's first, and this one
    BlockReducer reduce_block;

    INLINE Team(const Tiling& tiling) : tiling(tiling) {
        int bits = tiling.lane_bits;
        lanes = SPLIT ? THREADS : 1 << bits;
        blocks = SPLIT ? tiling.blocks : 1;
        block = blockIdx.x % blocks;
        first = SPLIT ? blockIdx.x / blocks : Index(blockIdx.x) * (THREADS >> bits);
        index = first + (SPLIT ? 0 : threadIdx.x >> bits);
        count = SPLIT ? gridDim.x / blocks : Index(gridDim.x) * THREADS >> bits;
    }

    INLINE Place locate(Index set, int round) const {
        const Tiling& t = tiling;
        int bits = t.strip_bits;
        Index slot = (Index(round) * blocks + block) * THREADS + (threadIdx.x & (lanes - 1));
        Index strip = slot >> bits;
        int lane = threadIdx.x & ((1 << bits) - 1);
        auto existing = [&](bool valid, Index packs) {
            return valid && set < t.sets ? int(max(Index(0), min(packs, Index(PACKS)))) : 0;
        };
        if constexpr (LAYOUT == COLUMNS) {
            Index pack = (set << bits) + lane, column = pack * VEC, row = strip * PACKS;
            int packs = existing(pack < t.length, t.segments - row);
            return {column, row * t.segment_stride + column, t.segment_stride, column, 0, packs, packs && !row};
        }
        Index segment = LAYOUT == ROWS ? 0 : unsigned(strip) / unsigned(t.strips);
        Index pack = ((strip - segment * t.strips) * PACKS << bits) + lane;
        int packs = existing(segment < t.segments, ((t.length - pack - 1) >> bits) + 1);
        Index parameter = LAYOUT == ROWS     ? pack * VEC
                          : LAYOUT == GROUPS ? set % t.groups * t.segments + segment
                                             : set % t.groups;
        Index offset = set * t.set_stride + segment * t.segment_stride + pack * VEC;
        return {set, offset, VEC << bits, parameter, set * t.segments * t.strips + strip, packs, packs && !slot};
    }

    // Replaces each thread's summaries by those of the whole sets.
    template <class Summary> INLINE void reduce(Summary (&mine)[SETS_HELD], Index set, Summary* mail) {
        if constexpr (LAYOUT == COLUMNS) return reduce_columns(mine, set, mail);
        mine[0] = reduce_block(mine[0], lanes);
        if constexpr (SPLIT) {
            Summary* boxes = mail + set * blocks;
            if (threadIdx.x == 0) post(boxes + block, mine[0]);
            int readers = min(THREADS, power_of_two_from(blocks));
            mine[0] = reduce_block(collect(boxes, blocks, readers), readers);
        }
    }

private:
    static INLINE int power_of_two_from(int n) { return 1 << (32 - __clz(n - 1)); }

    template <class Summary> INLINE void reduce_columns(Summary (&mine)[SETS_HELD], Index set, Summary* mail) {
        constexpr int PITCH = THREADS + 1;  // off the stride of the banks
        __shared__ Wide buffer[SETS_HELD * PITCH + THREADS][WORDS<Summary>];
        Summary *table = reinterpret_cast<Summary*>(buffer), *totals = table + SETS_HELD * PITCH;
        int bits = tiling.strip_bits, columns = VEC << bits, readers = THREADS / columns;

        // Transpose, so that neighbouring threads hold the same column.
        int lane = threadIdx.x & ((1 << bits) - 1);
        UNROLL for (int i = 0; i < SETS_HELD; ++i)
            table[i * PITCH + lane * (THREADS >> bits) + (threadIdx.x >> bits)] = mine[i];
        __syncthreads();
        int column = threadIdx.x / readers, reader = threadIdx.x % readers;
        Summary* parts = table + column % VEC * PITCH + column / VEC * (THREADS >> bits) + reader;
        Summary total = parts[0];
        UNROLL for (int i = 1; i < SETS_HELD; ++i) total = merge(total, parts[i * readers]);
        total = reduce_block(total, readers);

        if constexpr (SPLIT) {
            // Too much for every block to read: each sums a few columns, and posts their totals.
            Summary *boxes = mail + set * columns * (blocks + 1), *results = boxes + columns * blocks;
            if (reader == 0) post(boxes + column * blocks + block, total);
            int owned = power_of_two_from((columns + blocks - 1) / blocks);
            if (block * owned < columns) {
                readers = THREADS / owned;
                column = block * owned + threadIdx.x / readers;
                total = reduce_block(collect(boxes + column * blocks, blocks, readers), readers);
                if (threadIdx.x % readers == 0) post(results + column, total);
            }
            if (threadIdx.x < columns) totals[threadIdx.x] = await(results + threadIdx.x);
        } else if (reader == 0) {
            totals[column] = total;
        }
        __syncthreads();
        UNROLL for (int i = 0; i < SETS_HELD; ++i) mine[i] = totals[lane * VEC + i];
    }
};
