// Every figure of a tensor, or of a tensor against another, in one pass and in float64.
// Settings: their types LEFT and RIGHT, BOTH, THREADS, RESIDENT, and the constants of sketch.py and error_map.py.
#define T double
#include "reduce.cuh"

using Word = unsigned long long;
constexpr int EXPONENTS = 2048, AHEAD = 4, AXES = 8;
constexpr Word PLACE = (1ull << 36) - 1;  // a key is an error's leading bits, and then its element's place

struct Totals {
    double squares = 0, largest = 0, nans = 0, kept = 0, kept_squares = 0, right_kept = 0;
    double count = 0, right_squares = 0, error_squares = 0, error_dot = 0, largest_error = 0, flushed = 0,
           disagreements = 0;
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

INLINE int cell_of(Word place, const Grid& grid) {
    int cell = 0;
    UNROLL for (int k = 0; k < AXES; ++k) {
        const Axis& axis = grid.axes[k];
        if (!axis.cells) break;
        cell = cell * int(axis.cells) + int(__umul64hi(place * axis.fraction, axis.length) >> axis.shift);
    }
    return cell;
}

INLINE bool is_negated(Word place) {
    constexpr unsigned FACTOR = SCRAMBLE;
    unsigned hash = unsigned(place % PERIOD) * FACTOR;
    hash = (hash ^ hash >> 15) * FACTOR;
    return (hash ^ hash >> 13) * FACTOR >> 31;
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
    unsigned nans = 0, kept = 0, right_kept = 0, count = 0, disagreements = 0;
    auto add = [&](Index place, double a, double b) {
        int exponent = __double2hiint(a) >> 20 & (EXPONENTS - 1);
        bool finite = exponent != EXPONENTS - 1, negated = is_negated(place);
        atomicAdd(counts + exponent, 1);
        if (finite) mine.squares += a * a, mine.largest = fmax(mine.largest, fabs(a));
        else nans += isnan(a);
        if (finite && a > mask_level) ++kept, mine.kept_squares += a * a, sketch += negated ? -a : a;
        if constexpr (BOTH) {
            if (isfinite(b) && b > mask_level) ++right_kept, right_sketch += negated ? -b : b;
            double error = a - b, gap = fabs(error);
            if (finite && isfinite(b)) {
                ++count, mine.right_squares += b * b, mine.error_squares += error * error;
                mine.error_dot += error * b, mine.largest_error = fmax(mine.largest_error, gap);
                if (a == 0) mine.flushed += b * b;
            } else {
                disagreements += !(a == b || (isnan(a) && isnan(b)));
                gap = a == b ? 0 : __hiloint2double(0x7ff00000, 0);
            }
            Word key = __double_as_longlong(gap) & ~PLACE | PLACE - place;
            Word* best = worst + cell_of(place, grid);
            if (key > *best) atomicMax(best, key);
        }
    };
    // With a multiple of BUCKETS as its stride, a thread keeps to one bucket. The few left over stay idle.
    int first = blockIdx.x * THREADS + threadIdx.x, stride = gridDim.x * THREADS / BUCKETS * BUCKETS;
    ROLLED for (Index start = first < stride ? first : size; start < size; start += AHEAD * stride) {
        LEFT a[AHEAD];
        RIGHT b[AHEAD] = {};
        UNROLL for (int j = 0; j < AHEAD; ++j) {
            Index place = min(start + j * stride, size - 1);
            a[j] = left[place];
            if constexpr (BOTH) b[j] = right[place];
        }
        UNROLL for (int j = 0; j < AHEAD; ++j)
            if (start + j * stride < size) add(start + j * stride, widen(a[j]), widen(b[j]));
    }
    mine.nans = nans, mine.kept = kept, mine.right_kept = right_kept;
    mine.count = count, mine.disagreements = disagreements;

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
        UNROLL for (int k = 0; k < WORDS<Totals>; ++k) words(mine)[k] = __ldcg(words(of_block[threadIdx.x]) + k);
    mine = reduce(mine, THREADS);
    if (threadIdx.x == 0) figures->totals = mine;
#if BOTH
    if (Word key = threadIdx.x < CELLS ? __ldcg(figures->worst + threadIdx.x) : 0) {
        Word place = figures->worst[threadIdx.x] = PLACE - (key & PLACE);
        figures->worst_left[threadIdx.x] = widen(left[place]);
        figures->worst_right[threadIdx.x] = widen(right[place]);
    }
#endif
}
