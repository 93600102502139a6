// Blocks pass summaries through boxes in global memory, which start as all ones. A word is its own flag, so
// there is no fence, which would wait for every store in flight.
#pragma once
#include "reduce.cuh"

INLINE bool is_blank(float word) { return __float_as_int(word) == -1; }
INLINE bool is_blank(double word) { return __double_as_longlong(word) == -1; }

template <class Summary> struct alignas(16) Box {
    unsigned bits[sizeof(Wide)];  // room for four words

    INLINE void post(Summary summary) {
        UNROLL for (int k = 0; k < WORDS<Summary>; ++k)  // one NaN for another
            if (is_blank(words(summary)[k])) words(summary)[k] = __int_as_float(0x7fc00000);
        Box letter = {};
        memcpy(&letter, &summary, sizeof summary);
        UNROLL for (int i = 0; i < sizeof summary / 4; i += 4) {
            const unsigned* w = letter.bits + i;
            asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};"
                         ::"l"(bits + i), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]) : "memory");
        }
    }

    INLINE Summary peek() const {
        Box letter;
        UNROLL for (int i = 0; i < sizeof(Summary) / 4; i += 4) {
            unsigned* w = letter.bits + i;
            asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(bits + i) : "memory");
        }
        Summary summary;
        memcpy(&summary, &letter, sizeof summary);
        return summary;
    }
};

// A warp waits for `count` boxes, and gets their total. It asks again only for those that were blank.
template <class Summary> INLINE Summary collect(const Box<Summary>* boxes, int count) {
    constexpr int BATCH = 5;  // loads in flight in each lane
    Summary total;
    ROLLED for (int first = threadIdx.x % 32; first < count; first += 32 * BATCH) {
        Summary parts[BATCH];
        bool missing[BATCH];
        UNROLL for (int i = 0; i < BATCH; ++i) missing[i] = first + 32 * i < count;
        for (bool waiting = true; waiting;) {
            waiting = false;
            UNROLL for (int i = 0; i < BATCH; ++i) if (missing[i]) parts[i] = boxes[first + 32 * i].peek();
            UNROLL for (int i = 0; i < BATCH; ++i) {
                missing[i] = false;
                UNROLL for (int k = 0; k < WORDS<Summary>; ++k) missing[i] |= is_blank(words(parts[i])[k]);
                waiting |= missing[i];
            }
        }
        UNROLL for (int i = 0; i < BATCH; ++i) if (first + 32 * i < count) total = merge(total, parts[i]);
    }
    return reduce_warp(total, 32);
}
