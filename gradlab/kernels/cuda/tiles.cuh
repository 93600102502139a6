// Which thread holds which elements, and what it does with them. tiling.py explains the terms.
// Settings: T, LAYOUT, THREADS, STRIP, PACKS, VEC, WHOLE (every thread at work has all its packs).
#pragma once
#include "reduce.cuh"

#define FOR_PACKS(j) UNROLL for (int j = 0; j < PACKS; ++j)
#define FOR_ITEMS(i) UNROLL for (int i = 0; i < VEC; ++i)
#define FOR_SETS(i) UNROLL for (int i = 0; i < SETS_HELD; ++i)

enum { ROWS, GROUPS, PLANES, COLUMNS };
constexpr int SETS_HELD = LAYOUT == COLUMNS ? VEC : 1;

struct Tiling {
    Index sets, set_stride, segments, segment_stride, length, strips, groups, lanes, blocks, tiles, phase;
};

using Tile = Pack<T, VEC>[PACKS];

// One thread's share of a set.
struct Place {
    Index set;        // in COLUMNS, the first of the thread's VEC sets
    Index offset;     // of its first pack in the tensor
    Index step;       // from one pack to the next
    Index parameter;  // the index of the first element's weight
    Index strip;      // numbered through the whole tensor
    int rest;         // packs that exist in the strip, from this thread's first on
    bool leads;       // true in one thread of each set

    INLINE bool has(int pack) const { return WHOLE || pack * STRIP < rest; }
    INLINE int packs() const { return WHOLE ? PACKS : (rest + STRIP - 1) / STRIP; }

    // A pack that does not exist reads as zeros, so that the arithmetic needs no branches.
    template <class A> INLINE Pack<A, VEC> read(const A* first, int pack) const {
        Pack<A, VEC> values = {};
        if (has(pack)) values = load<VEC>(first + pack * step);
        return values;
    }
    INLINE void write(T* tensor, int pack, const Wide (&values)[VEC]) const {
        store(tensor + offset + pack * step, Pack<T, VEC>::of(values), has(pack));
    }
};

// The place of the set's thread number `slot`. A set from `t.sets` on has no elements.
INLINE Place locate(const Tiling& t, Index set, Index slot) {
    int lane = slot & (STRIP - 1);
    auto clamped = [&](bool valid, Index rest) {
        return valid && set < t.sets ? int(max(Index(0), min(rest, Index(STRIP * PACKS - lane)))) : 0;
    };
    if constexpr (LAYOUT == COLUMNS) {  // a strip runs across the sets, and a block's strips down the rows
        constexpr int HEIGHT = THREADS / STRIP;
        Index pack = set * STRIP + lane, column = pack * VEC;
        Index row = (slot & -Index(THREADS)) / STRIP * PACKS + int(slot & (THREADS - 1)) / STRIP;
        int rest = clamped(pack < t.length, (t.segments - row + HEIGHT - 1) / HEIGHT * STRIP - lane);
        Index offset = row * t.segment_stride + column;
        return {column, offset, HEIGHT * t.segment_stride, column, 0, rest, rest && !row};
    }
    Index strip = (unsigned long long)slot / STRIP;
    Index segment = LAYOUT == ROWS ? 0 : unsigned(strip) / unsigned(t.strips);
    Index pack = (strip - segment * t.strips) * (PACKS * STRIP) + lane;
    int rest = clamped(LAYOUT == ROWS || segment < t.segments, t.length - pack);
    Index group = unsigned(set) % unsigned(t.groups);
    Index parameter = LAYOUT == ROWS     ? pack * VEC
                      : LAYOUT == GROUPS ? group * t.segments + segment
                                         : group;
    Index offset = set * t.set_stride + segment * t.segment_stride + pack * VEC;
    return {set, offset, STRIP * VEC, parameter, set * t.segments * t.strips + strip, rest, rest && !slot};
}

template <int N> struct Inputs {
    const T* tensors[N];

    INLINE void read(const Place& place, Tile (&tiles)[N]) const {
        FOR_PACKS(j)
            UNROLL for (int k = 0; k < N; ++k) tiles[k][j] = place.read(tensors[k] + place.offset, j);
    }
    INLINE void prefetch(const Place& place) const {
        if (place.rest) FOR_PACKS(j) UNROLL for (int k = 0; k < N; ++k) if (place.has(j))
            asm volatile("prefetch.global.L2 [%0];" ::"l"(tensors[k] + place.offset + j * place.step));
    }
};

// A kernel is an Op with a type Summary, whose steps each thread takes for its own Place:
//   fetch      loads what is small, weights and statistics, which the sweep then puts in `given`
//   read       keeps its tiles in registers
//   summarise  reduces them, once for each tile
//   reread     follows `read`, after a wait in which the tiles have left the registers
//   finish     receives the summaries of the whole sets
//   write      stores the results
//   conclude   follows a thread's last `summarise`, with the number of its team
struct Op {
    struct Given {} given;
    INLINE Given fetch(const Place&) const { return {}; }
    INLINE void conclude(const Place&, Index) {}
};
