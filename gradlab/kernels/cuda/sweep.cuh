// The loop that every norm and softmax shares: read a set, reduce it, write it from the same registers.
// Settings: those of team.cuh, and PREFETCH.
#pragma once
#include "team.cuh"

#define FOR_PACKS(j, place) UNROLL for (int j = 0; j < PACKS; ++j) if (j < (place).packs)
#define FOR_ITEMS(i) UNROLL for (int i = 0; i < VEC; ++i)

using Tile = Pack<T, VEC>[PACKS];

// With PREFETCH, a thread's next tile travels to shared memory while the team reduces and writes this one.
template <int INPUTS> struct Reader {
    const T* inputs[INPUTS];

    INLINE void request(const Place& place) const {
#if PREFETCH == 1
        FOR_PACKS(j, place) UNROLL for (int k = 0; k < INPUTS; ++k) {
            unsigned to = __cvta_generic_to_shared(stage(k, j));
            const T* from = inputs[k] + place.offset + j * place.step;
            constexpr int BYTES = sizeof(T) * VEC;
            if constexpr (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
            else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(BYTES) : "memory");
        }
#elif PREFETCH == 2
        FOR_PACKS(j, place) UNROLL for (int k = 0; k < INPUTS; ++k)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(inputs[k] + place.offset + j * place.step));
#endif
    }

    INLINE void take(const Place& place, Tile (&tiles)[INPUTS]) const {
#if PREFETCH == 1
        asm volatile("cp.async.wait_all;" ::: "memory");
#endif
        UNROLL for (int j = 0; j < PACKS; ++j) UNROLL for (int k = 0; k < INPUTS; ++k) {
            tiles[k][j] = {};
            if (j < place.packs)
                tiles[k][j] = PREFETCH == 1 ? *stage(k, j) : load<VEC>(inputs[k] + place.offset + j * place.step);
        }
    }

    static INLINE Pack<T, VEC>* stage(int input, int pack) {
        extern __shared__ __align__(16) char staging[];
        return reinterpret_cast<Pack<T, VEC>*>(staging) + (input * PACKS + pack) * THREADS + threadIdx.x;
    }
};

// An Op has a type Summary, a flag REDUCES, and these steps, which each thread takes for its own Place:
//   prepare  loads what is small: weights and statistics
//   read     keeps the tiles in registers and summarises them; `fresh` is false on a second visit
//   finish   receives the summaries of the whole sets
//   write    stores the results
// A set too large for the card is read in rounds, and then again backwards, while the latest are in L2.
template <class Op, int INPUTS>
INLINE void sweep(Op& op, Reader<INPUTS> reader, Team& team, typename Op::Summary* mail) {
    using Summary = typename Op::Summary;
    const int last = STREAMED ? team.tiling.rounds - 1 : 0, first = Op::REDUCES ? 0 : last;
    auto locate = [&](Index set, int visit) { return team.locate(set, last - abs(last - visit)); };

    reader.request(locate(team.index, first));
    // The teams of one block meet at its barriers, so all go on while the first has work.
    for (Index done = 0; team.first + done < team.tiling.sets; done += team.count) {
        Index set = team.index + done;
        Summary totals[SETS_HELD];
        _Pragma("unroll 1") for (int visit = first; visit <= 2 * last; ++visit) {
            Place place = locate(set, visit);
            op.prepare(place);
            Tile tiles[INPUTS];
            reader.take(place, tiles);
            reader.request(visit < 2 * last ? locate(set, visit + 1) : locate(set + team.count, first));

            Summary parts[SETS_HELD];
            op.read(place, tiles, parts, visit <= last);
            if (visit <= last)
                UNROLL for (int i = 0; i < SETS_HELD; ++i) totals[i] = STREAMED ? merge(totals[i], parts[i]) : parts[i];
            if (visit == last) {
                if constexpr (Op::REDUCES) team.reduce(totals, set, mail);
                op.finish(team.locate(set, 0), totals);
            }
            if (visit >= last) op.write(place);
        }
    }
}
