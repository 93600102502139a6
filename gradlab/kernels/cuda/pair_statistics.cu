// Each block summarises its share of two tensors, in float64. Settings: their types LEFT and RIGHT, RESIDENT.
#define T double
#include "gather.cuh"

struct Pair {
    double count = 0, squares = 0, error_squares = 0, error_dot = 0, largest = 0, flushed = 0,
           disagreements = 0;
};

INLINE Pair merge(Pair a, Pair b) {
    return {a.count + b.count,         a.squares + b.squares,       a.error_squares + b.error_squares,
            a.error_dot + b.error_dot, fmax(a.largest, b.largest), a.flushed + b.flushed,
            a.disagreements + b.disagreements};
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
pair_statistics(Index size, Pair* of_block, const LEFT* left, const RIGHT* right) {
    Pair mine;
    auto add = [&](auto a, auto b) {
        constexpr int N = decltype(a)::SIZE;
        double values[N], errors[N], error_squares = 0, count = N;
        bool flushes = false;
        UNROLL for (int i = 0; i < N; ++i) {
            values[i] = b[i], errors[i] = a[i] - values[i];
            error_squares += errors[i] * errors[i];
            flushes |= a[i] == 0;
        }
        if (!isfinite(error_squares)) {  // rare, so single elements are looked at only now
            error_squares = 0;
            UNROLL for (int i = 0; i < N; ++i) {
                if (!isfinite(a[i]) || !isfinite(b[i])) {
                    mine.disagreements += !(a[i] == b[i] || (isnan(a[i]) && isnan(b[i])));
                    values[i] = errors[i] = 0, --count;
                }
                error_squares += errors[i] * errors[i];
            }
        }
        mine.count += count;
        mine.error_squares += error_squares;
        UNROLL for (int i = 0; i < N; ++i) {
            mine.squares += values[i] * values[i];
            mine.error_dot += errors[i] * values[i];
            if (fabs(errors[i]) > mine.largest) mine.largest = fabs(errors[i]);
        }
        if (flushes) UNROLL for (int i = 0; i < N; ++i) if (a[i] == 0) mine.flushed += values[i] * values[i];
    };
    gather(size, add, left, right);
    mine = BlockReducer()(mine, THREADS);
    if (threadIdx.x == 0) of_block[blockIdx.x] = mine;
}
