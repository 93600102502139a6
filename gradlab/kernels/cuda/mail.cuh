// Blocks pass summaries through boxes in global memory, which start as all ones. A word is its own flag, so
// there is no fence, which would wait for every store in flight.
#pragma once
#include "reduce.cuh"

INLINE bool is_blank(float word) { return __float_as_int(word) == -1; }
INLINE bool is_blank(double word) { return __double_as_longlong(word) == -1; }

template <class Summary> struct alignas(sizeof(Summary) == 8 ? 8 : 16) Box {
    unsigned bits[(WORDS<Summary> > 2 ? 4 : 2) * sizeof(Wide) / 4];  // room for two words or four

    INLINE void post(Summary summary) {
        UNROLL for (int k = 0; k < WORDS<Summary>; ++k)  // one NaN for another
            if (is_blank(words(summary)[k])) words(summary)[k] = __int_as_float(0x7fc00000);
        Box letter = {};
        memcpy(&letter, &summary, sizeof summary);
        if constexpr (sizeof summary == 8)
            asm volatile("st.relaxed.gpu.global.v2.b32 [%0], {%1, %2};"
                         ::"l"(bits), "r"(letter.bits[0]), "r"(letter.bits[1]) : "memory");
        else UNROLL for (int i = 0; i < sizeof summary / 4; i += 4) {
            const unsigned* w = letter.bits + i;
            asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};"
                         ::"l"(bits + i), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]) : "memory");
        }
    }

    INLINE Summary peek() const {
        Box letter;
        if constexpr (sizeof(Summary) == 8)
            asm volatile("ld.relaxed.gpu.global.v2.b32 {%0, %1}, [%2];"
                         : "=r"(letter.bits[0]), "=r"(letter.bits[1]) : "l"(bits) : "memory");
        else UNROLL for (int i = 0; i < sizeof(Summary) / 4; i += 4) {
            unsigned* w = letter.bits + i;
            asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(bits + i) : "memory");
        }
        Summary summary;
        memcpy(&summary, &letter, sizeof summary);
        return summary;
    }
};

// The total of N summaries, by halves, so that the merges do not wait for each other.
template <int N, class Summary> INLINE Summary join(const Summary* first, int stride = 1) {
    if constexpr (N == 1) return *first;
    else return merge(join<N / 2>(first, stride), join<N - N / 2>(first + N / 2 * stride, stride));
}

// Waits for the boxes first, first + stride... below `end`, and returns their total. It has BATCH loads in
// flight, and asks again only for those that were blank.
template <int BATCH, class Summary>
INLINE Summary receive(const Box<Summary>* boxes, int first, int stride, int end) {
    Summary total;
    ROLLED for (; first < end; first += stride * BATCH) {
        Summary parts[BATCH];
        bool missing[BATCH];
        UNROLL for (int i = 0; i < BATCH; ++i) missing[i] = first + stride * i < end;
        for (bool waiting = true; waiting;) {
            waiting = false;
            UNROLL for (int i = 0; i < BATCH; ++i)
                if (missing[i]) parts[i] = boxes[first + stride * i].peek();
            UNROLL for (int i = 0; i < BATCH; ++i) {
                missing[i] = false;
                UNROLL for (int k = 0; k < WORDS<Summary>; ++k) missing[i] |= is_blank(words(parts[i])[k]);
                waiting |= missing[i];
            }
        }
        total = merge(total, join<BATCH>(parts));
    }
    return total;
}
