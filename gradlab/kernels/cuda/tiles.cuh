// Which thread holds which elements, and what it does with them. tiling.py explains the terms.
// Settings: T, LAYOUT, THREADS, STRIP, PACKS, VEC, WHOLE (every thread at work has all its packs), RAGGED, FOLDED.
#pragma once
#include "reduce.cuh"

#define FOR_PACKS(j) UNROLL for (int j = 0; j < PACKS; ++j)
#define FOR_ITEMS(i) UNROLL for (int i = 0; i < VEC; ++i)
#define FOR_SETS(i) UNROLL for (int i = 0; i < SETS_HELD; ++i)

enum { ROWS, GROUPS, PLANES, COLUMNS };
constexpr int SETS_HELD = LAYOUT == COLUMNS ? VEC : 1;
constexpr int SPAN = STRIP * VEC;  // elements in one pack of each thread of a strip

struct Tiling {
    Index sets, set_stride, segments, segment_stride, length, strips, groups, last, positions;
    Index lanes, blocks, tiles, phase;
};

using Tile = Pack<T, VEC>[PACKS];

// One thread's share of a set.
struct Place {
    Index set;        // in COLUMNS, the first of the thread's VEC columns
    Index offset;     // of its first pack in the tensor
    Index step;       // from one pack to the next
    Index parameter;  // the index of the first element's weight
    Index strip;      // numbered through the whole tensor
    int rest;         // packs that exist in the strip, from this thread's first on
    bool at_work;     // it has a pack in this set, or if RAGGED may have one in another
    unsigned leaders; // a bit for each set held, which is on in one thread of that set
    int begin, end;   // if RAGGED, element i of pack j counts if i + j SPAN lies between these
    unsigned channels[SETS_HELD];  // if FOLDED, the set of each column

    INLINE Index set_of(int i) const { return !rest ? 0 : FOLDED ? channels[i] : set + i; }
    INLINE bool leads(int i) const { return leaders >> i & 1; }
    INLINE bool has(int pack) const { return WHOLE || pack * STRIP < rest; }
    INLINE bool has(int pack, int i) const {
        return RAGGED ? (pack || i >= begin) && pack * SPAN + i < end : has(pack);
    }
    INLINE int elements(int i) const {  // of each set held
        if (!RAGGED) return (WHOLE ? PACKS : (rest + STRIP - 1) / STRIP) * (VEC / SETS_HELD);
        return LAYOUT == COLUMNS ? (end - i + SPAN - 1) / SPAN : end / SPAN * VEC + min(end % SPAN, VEC) - begin;
    }

    // A pack that does not exist reads as zeros, so that the arithmetic needs no branches. A ragged one has
    // its neighbours' elements, which `item` and `distance` turn into zeros.
    template <class A> INLINE Pack<A, VEC> read(const A* first, int pack) const {
        Pack<A, VEC> values = {};
        if (has(pack)) values = load<VEC>(first + pack * step);
        return values;
    }
    INLINE Wide item(const Tile& tile, int j, int i) const { return !RAGGED || has(j, i) ? tile[j][i] : 0; }
    INLINE Wide distance(const Tile& tile, int j, int i, Wide from) const {
        return RAGGED ? (has(j, i) ? tile[j][i] - from : 0) : tile[j][i] - (has(j) ? from : 0);
    }
    INLINE void write(T* tensor, int pack, const Wide (&values)[VEC]) const {
        T* first = tensor + offset + pack * step;
        bool full = has(pack, 0) && has(pack, VEC - 1);
        store(first, Pack<T, VEC>::of(values), full);
        if (RAGGED && has(pack) && !full)
            FOR_ITEMS(i) store(first + i, Pack<T, 1>{convert<T>(values[i])}, has(pack, i));
    }
};

INLINE int clamp(Index value, int most) { return int(max(Index(0), min(value, Index(most)))); }

// A strip runs across the sets, and a block's strips down the rows.
INLINE Place locate_in_columns(const Tiling& t, Index set, Index slot) {
    constexpr int HEIGHT = THREADS / STRIP;
    int lane = slot & (STRIP - 1);
    Index pack = set * STRIP + lane, column = pack * VEC;
    Index row = (slot & -Index(THREADS)) / STRIP * PACKS + int(slot & (THREADS - 1)) / STRIP;
    Index rows = t.segments - row - (RAGGED && column >= t.last);
    int packs = pack < t.length && set < t.sets ? clamp((rows + HEIGHT - 1) / HEIGHT, PACKS) : 0;
    Place place = {column, row * t.segment_stride + column, HEIGHT * t.segment_stride, column, 0,
                   max(packs * STRIP - lane, 0), packs > 0, packs && !row ? ~0u : 0, 0, packs * SPAN};
    if (RAGGED && packs && row + (packs - 1) * HEIGHT == t.segments - 1)
        place.end += clamp(t.last - column, VEC) - SPAN;
    if constexpr (FOLDED) {
        const unsigned positions = t.positions, groups = t.groups;
        unsigned plane = unsigned(column) / positions, position = unsigned(column) % positions;
        unsigned channel = plane % groups;
        FOR_SETS(i) {
            place.channels[i] = channel;
            if (position || plane >= groups) place.leaders &= ~(1u << i);
            if (++position == positions) position = 0, ++plane, channel = channel + 1 == groups ? 0 : channel + 1;
        }
    }
    return place;
}

// The place of the set's thread number `slot`. A set from `t.sets` on has no elements.
INLINE Place locate(const Tiling& t, Index set, Index slot) {
    if constexpr (LAYOUT == COLUMNS) return locate_in_columns(t, set, slot);
    int lane = slot & (STRIP - 1);
    Index strip = (unsigned long long)slot / STRIP;
    Index segment = LAYOUT == ROWS ? 0 : unsigned(strip) / unsigned(t.strips);
    Index pack = (strip - segment * t.strips) * (PACKS * STRIP) + lane;
    bool valid = (LAYOUT == ROWS || segment < t.segments) && set < t.sets;
    Index start = set * t.set_stride + segment * t.segment_stride;
    int skew = RAGGED ? start & (VEC - 1) : 0, most = STRIP * PACKS - lane;
    int end = valid ? clamp(t.last + skew - pack * VEC, most * VEC) : 0;
    int room = valid ? clamp(t.length - pack, most) : 0, rest = RAGGED ? (end + VEC - 1) / VEC : room;
    Index group = unsigned(set) % unsigned(t.groups);
    Index parameter = LAYOUT == ROWS     ? pack * VEC - skew
                      : LAYOUT == GROUPS ? group * t.segments + segment
                                         : group;
    return {set, start - skew + pack * VEC, SPAN, parameter, set * t.segments * t.strips + strip, rest, room > 0,
            rest && !slot, valid && !pack ? skew : 0, end};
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
//   summarise  reduces them. Only in COLUMNS may the summaries hold earlier tiles, to which it adds
//   finish     receives the summaries of the whole sets
//   reread     is `read` again, after a wait in which the tiles have left the registers
//   anticipate comes a little before `write`, which may have more to load
//   write      stores the results
//   conclude   follows a thread's last `summarise`, with the number of its team
struct Op {
    struct Given {} given;
    INLINE Given fetch(const Place&) const { return {}; }
    INLINE void anticipate(const Place&) const {}
    INLINE void conclude(const Place&, Index) {}
};
