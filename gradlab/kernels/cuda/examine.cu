// Every figure of a tensor, or of a tensor against another, in one pass and in float64.
// Settings: their types LEFT and RIGHT, BOTH, THREADS, RESIDENT, an unsigned type PLACE that reaches
// well past their size, and the constants of sketch.py and error_map.py.
#define T double
#include "reduce.cuh"

using Word = unsigned long long;
constexpr int EXPONENTS = 2048, AHEAD = 4, AXES = 8;
constexpr Word LOW = (1ull << 36) - 1;  // a key is an error's leading bits, and then its element's place

struct Totals {  // "kept" is what a sketch takes: neither a mask, nor NaN or Inf
    double kept_squares = 0, mask_squares = 0, largest = 0, nans = 0, left_out = 0, right_left_out = 0;
    double not_finite = 0, right_squares = 0, error_squares = 0, error_dot = 0, largest_error = 0;
    double flushed = 0, disagreements = 0;
};

INLINE Totals merge(Totals a, Totals b) {
    Totals sum;
    UNROLL for (int k = 0; k < WORDS<Totals>; ++k) words(sum)[k] = words(a)[k] + words(b)[k];
    sum.largest = fmax(a.largest, b.largest), sum.largest_error = fmax(a.largest_error, b.largest_error);
    return sum;
}

struct Figures {  // zeros at the start
    Word finished;
    Totals totals;
    Word exponents[EXPONENTS];
    double sketch[BUCKETS];
#if BOTH
    double right_sketch[BUCKETS];
    Word worst[CELLS];
    double worst_left[CELLS], worst_right[CELLS];
#endif
};

// An axis that the grid divides. `place * fraction` wraps round to how far along the axis an element lies.
struct Axis { Word fraction, length, shift, cells; };
struct Grid { Axis axes[AXES]; };

INLINE PLACE along(PLACE place, const Axis& axis) {
    if constexpr (sizeof(PLACE) == 8) return __umul64hi(place * axis.fraction, axis.length);
    // Below 2^31 elements the upper word, rounded up, is exact enough.
    unsigned small = place, low = axis.fraction, high = axis.fraction >> 32;
    return __umulhi(__umulhi(small, low) + small * high + 1, unsigned(axis.length));
}

INLINE int cell_of(PLACE place, const Grid& grid) {
    int cell = 0;
    UNROLL for (int k = 0; k < AXES; ++k) {
        const Axis& axis = grid.axes[k];
        if (!int(axis.cells)) break;
        cell = cell * int(axis.cells) + int(along(place, axis) >> int(axis.shift));
    }
    return cell;
}

INLINE unsigned sign_bit(PLACE place) {
    constexpr unsigned FACTOR = SCRAMBLE;
    unsigned hash = unsigned(place % PERIOD) * FACTOR;
    hash = (hash ^ hash >> 15) * FACTOR;
    return (hash ^ hash >> 13) * FACTOR & 1u << 31;
}

INLINE double signed_by(unsigned bit, double x) {
    return __hiloint2double(__double2hiint(x) ^ bit, __double2loint(x));
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
examine(Index size, Figures* figures, const LEFT* __restrict__ left, const RIGHT* __restrict__ right,
        double mask_level, Grid grid) {
    __shared__ unsigned counts[EXPONENTS];
    __shared__ Word worst[CELLS];
    for (int i = threadIdx.x; i < EXPONENTS; i += THREADS) counts[i] = 0;
    if (threadIdx.x < CELLS) worst[threadIdx.x] = 0;
    __syncthreads();

    Totals mine;
    double sketch = 0, right_sketch = 0;
    unsigned nans = 0, left_out = 0, right_left_out = 0, not_finite = 0, disagreements = 0;
    const double INF = __hiloint2double(0x7ff00000, 0);
    auto add = [&](PLACE place, double a, double b) {
        unsigned sign = sign_bit(place);
        atomicAdd(counts + (__double2hiint(a) >> 20 & (EXPONENTS - 1)), 1);
        double kept = a, right_kept = b, magnitude = fabs(a), error = a - b, gap = fabs(error);
        if (!(a > mask_level && b > mask_level && gap < INF)) {  // rare, so it is looked into only now
            if (!(a > mask_level && a < INF)) {
                kept = 0, ++left_out, nans += isnan(a);
                if (isfinite(a)) mine.mask_squares += a * a;
                else magnitude = 0;
            }
            if (!(b > mask_level && b < INF)) right_kept = 0, ++right_left_out;
            if (!isfinite(a) || !isfinite(b)) {
                ++not_finite, disagreements += !(a == b || (isnan(a) && isnan(b)));
                gap = a == b ? 0 : INF, b = error = 0;
            }
        }
        mine.kept_squares += kept * kept, sketch += signed_by(sign, kept);
        if (magnitude > mine.largest) mine.largest = magnitude;
        if constexpr (BOTH) {
            right_sketch += signed_by(sign, right_kept);
            mine.right_squares += b * b, mine.error_squares += error * error, mine.error_dot += error * b;
            if (fabs(error) > mine.largest_error) mine.largest_error = fabs(error);
            if (a == 0) mine.flushed += b * b;
            Word key = __double_as_longlong(gap) & ~LOW | LOW - place;
            Word* best = worst + cell_of(place, grid);
            if (key > *best) atomicMax(best, key);
        }
    };
    // With a multiple of BUCKETS as its stride, a thread keeps to one bucket. The few left over stay idle.
    unsigned first = blockIdx.x * THREADS + threadIdx.x, stride = gridDim.x * THREADS / BUCKETS * BUCKETS;
    PLACE end = size, place = first < stride ? first : end;
    ROLLED for (; place + (AHEAD - 1) * stride < end; place += AHEAD * stride) {
        LEFT a[AHEAD];
        RIGHT b[AHEAD] = {};
        UNROLL for (int j = 0; j < AHEAD; ++j) {
            a[j] = left[place + j * stride];
            if constexpr (BOTH) b[j] = right[place + j * stride];
        }
        UNROLL for (int j = 0; j < AHEAD; ++j) add(place + j * stride, widen(a[j]), widen(b[j]));
    }
    ROLLED for (; place < end; place += stride)
        add(place, widen(left[place]), BOTH ? widen(right[place]) : 0);
    mine.nans = nans, mine.left_out = left_out, mine.right_left_out = right_left_out;
    mine.not_finite = not_finite, mine.disagreements = disagreements;

    BlockReducer reduce;
    Totals* of_block = reinterpret_cast<Totals*>(figures + 1);
    mine = reduce(mine, THREADS);
    if (threadIdx.x == 0) of_block[blockIdx.x] = mine;
    for (int i = threadIdx.x; i < EXPONENTS; i += THREADS)
        if (counts[i]) atomicAdd(figures->exponents + i, Word(counts[i]));
    atomicAdd(figures->sketch + first % BUCKETS, sketch);
#if BOTH
    atomicAdd(figures->right_sketch + first % BUCKETS, right_sketch);
    if (threadIdx.x < CELLS) atomicMax(figures->worst + threadIdx.x, worst[threadIdx.x]);
#endif

    // The block that finishes last joins the others' totals, always in the same order.
    __threadfence();
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(&figures->finished, 1) == gridDim.x - 1)) return;
    __threadfence();
    mine = Totals();
    if (threadIdx.x < gridDim.x)
        UNROLL for (int k = 0; k < WORDS<Totals>; ++k)
            words(mine)[k] = __ldcg(words(of_block[threadIdx.x]) + k);
    mine = reduce(mine, THREADS);
    if (threadIdx.x == 0) figures->totals = mine;
#if BOTH
    if (Word key = threadIdx.x < CELLS ? __ldcg(figures->worst + threadIdx.x) : 0) {
        place = figures->worst[threadIdx.x] = LOW - (key & LOW);
        figures->worst_left[threadIdx.x] = widen(left[place]);
        figures->worst_right[threadIdx.x] = widen(right[place]);
    }
#endif
}
