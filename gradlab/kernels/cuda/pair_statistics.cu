// Each block summarises its share of two tensors, in float64. Settings: their types LEFT and RIGHT, THREADS, VEC.
#define T double
#include "gather.cuh"

struct Pair {
    double count = 0, squares = 0, error_squares = 0, error_dot = 0, largest = 0, flushed = 0, disagreements = 0;
};

INLINE Pair merge(Pair a, Pair b) {
    return {a.count + b.count,         a.squares + b.squares,       a.error_squares + b.error_squares,
            a.error_dot + b.error_dot, fmax(a.largest, b.largest), a.flushed + b.flushed,
            a.disagreements + b.disagreements};
}

extern "C" __global__ void __launch_bounds__(THREADS)
pair_statistics(Index size, Pair* of_block, const LEFT* left, const RIGHT* right) {
    Pair mine;
    unsigned count = 0, disagreements = 0;
    auto add = [&](auto a, auto b) {
        if (!(isfinite(a) & isfinite(b))) {
            disagreements += !(a == b || (a != a && b != b));
            return;
        }
        double value = b, error = a - value;
        ++count;
        mine.squares += value * value;
        mine.error_squares += error * error;
        mine.error_dot += error * value;
        if (fabs(error) > mine.largest) mine.largest = fabs(error);
        if (a == 0) mine.flushed += value * value;
    };
    gather(size, add, left, right);
    mine.count = count, mine.disagreements = disagreements;
    mine = BlockReducer()(mine, THREADS);
    if (threadIdx.x == 0) of_block[blockIdx.x] = mine;
}
