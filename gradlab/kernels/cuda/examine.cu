// Every figure of a tensor, or of a tensor against another, in one pass and in float64.
// Settings: their types LEFT and RIGHT, BOTH, THREADS, RESIDENT, AHEAD, an unsigned type PLACE that reaches
// well past their size, and the constants of sketch.py and error_map.py.
#define T double
#include "reduce.cuh"

using Word = unsigned long long;
constexpr int EXPONENTS = 2048, AXES = 8;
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
struct Grid {
    Axis axes[AXES];
    Word run;  // how many elements in a row share a cell, at least
    Word aligned;  // no pack lies in two cells
};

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

// A pack's signs, from the top bit down. `phase` is its number modulo PERIOD.
INLINE unsigned signs_of(unsigned phase) {
    constexpr unsigned FACTOR = SCRAMBLE;
    unsigned hash = phase * FACTOR;
    hash = (hash ^ hash >> 15) * FACTOR;
    return (hash ^ hash >> 13) * FACTOR;
}

INLINE double sign(unsigned signs, int j) { return __hiloint2double(signs << j & 1u << 31 | 0x3ff00000, 0); }

INLINE unsigned upper(double x) { return __double2hiint(x) & 0x7fffffff; }

INLINE Word key_of(double gap, PLACE place) { return __double_as_longlong(gap) & ~LOW | LOW - place; }

template <class A> INLINE A larger(A a, A b) { return a > b ? a : b; }
INLINE float larger(float a, float b) { return fmaxf(a, b); }

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
examine(Index size, Figures* figures, const LEFT* __restrict__ left, const RIGHT* __restrict__ right,
        double mask_level, Grid grid) {
    __shared__ unsigned counts[EXPONENTS];
    __shared__ Word worst[CELLS];
    __shared__ unsigned leaders[CELLS];  // the upper halves of those keys
    for (int i = threadIdx.x; i < EXPONENTS; i += THREADS) counts[i] = 0;
    if (threadIdx.x < CELLS) worst[threadIdx.x] = leaders[threadIdx.x] = 0;
    __syncthreads();

    Totals mine;
    double sketch[PACK] = {}, right_sketch[PACK] = {};
    unsigned nans = 0, left_out = 0, right_left_out = 0, not_finite = 0, disagreements = 0;
    const double INF = __hiloint2double(0x7ff00000, 0);
    auto count = [&](double a) { atomicAdd(counts + (__double2hiint(a) >> 20 & (EXPONENTS - 1)), 1); };
    auto add = [&](int j, unsigned signs, double kept, double right_kept) {
        mine.kept_squares += kept * kept, sketch[j] += sign(signs, j) * kept;
        if constexpr (BOTH) right_sketch[j] += sign(signs, j) * right_kept;
    };
    auto add_pair = [&](bool vanished, double b, double error) {
        mine.right_squares += b * b, mine.error_squares += error * error, mine.error_dot += error * b;
        if (vanished) mine.flushed += b * b;
    };
    // A wide atomic is a loop, in which rivals repeat each other's work. A narrow one first thins them out.
    auto offer_key = [&](int cell, Word key) {
        volatile unsigned* leader = leaders + cell;
        if (unsigned(key >> 32) < *leader) return;
        atomicMax(leaders + cell, unsigned(key >> 32));
        if (unsigned(key >> 32) == *leader && key > worst[cell]) atomicMax(worst + cell, key);
    };
    auto offer = [&](PLACE place, double gap) { offer_key(cell_of(place, grid), key_of(gap, place)); };
    // For an element that may be a mask, NaN or Inf.
    auto take_carefully = [&](PLACE place, int j, unsigned signs, double a, double b) {
        count(a);
        double kept = a, right_kept = b, magnitude = fabs(a), error = a - b, gap = fabs(error);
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
        add(j, signs, kept, right_kept), mine.largest = larger(mine.largest, magnitude);
        if constexpr (BOTH) {
            add_pair(a == 0, b, error), offer(place, gap);
            mine.largest_error = larger(mine.largest_error, fabs(error));
        }
    };
    decltype(widen(LEFT{})) largest = 0;
    const decltype(largest) safe = -0.49 * mask_level;  // a value and an error below this make no mask
    const unsigned safe_gap = upper(safe);
    // What is rare, a mask or an error that is its cell's worst so far, is ruled out once for a whole pack.
    auto take = [&](PLACE place, unsigned signs, const Pack<LEFT, PACK>& x, const Pack<RIGHT, PACK>& y) {
        double a[PACK], b[PACK], errors[PACK];
        decltype(x[0]) peak = 0;
        unsigned gap = 0;  // the upper word of the largest error, which orders them nearly, and NaN last
        UNROLL for (int j = 0; j < PACK; ++j) {
            a[j] = x[j], b[j] = BOTH ? y[j] : 0, errors[j] = BOTH ? a[j] - b[j] : a[j];
            peak = larger(peak, fabs(x[j])), gap = max(gap, upper(errors[j]));
        }
        if (!(peak < safe && gap < safe_gap)) {
            UNROLL for (int j = 0; j < PACK; ++j) take_carefully(place + j, j, signs, a[j], b[j]);
            return;
        }
        largest = larger(largest, peak);
        UNROLL for (int j = 0; j < PACK; ++j) count(a[j]), add(j, signs, a[j], b[j]);
        if constexpr (BOTH) {
            UNROLL for (int j = 0; j < PACK; ++j) add_pair(x[j] == 0, b[j], errors[j]);
            int cell = cell_of(place, grid);
            bool one_cell = int(grid.aligned) || (int(grid.run) >= PACK && cell == cell_of(place + PACK - 1, grid));
            // A cell whose worst is NaN says nothing about the largest finite error.
            unsigned leader = leaders[cell];
            if (one_cell && (gap | unsigned(LOW >> 32)) < leader && leader < upper(INF)) return;
            UNROLL for (int j = 0; j < PACK; ++j) mine.largest_error = larger(mine.largest_error, fabs(errors[j]));
            if (one_cell) {
                Word key = 0;
                UNROLL for (int j = 0; j < PACK; ++j) key = larger(key, key_of(fabs(errors[j]), place + j));
                offer_key(cell, key);
            } else UNROLL for (int j = 0; j < PACK; ++j) offer(place + j, fabs(errors[j]));
        }
    };

    // With a multiple of BUCKETS as its stride, a thread keeps to its buckets. The few left over stay idle.
    unsigned first = blockIdx.x * THREADS + threadIdx.x, stride = gridDim.x * THREADS / BUCKETS * BUCKETS;
    unsigned phase = first % PERIOD, advance = stride % PERIOD;
    PLACE packs = size / PACK, pack = first < stride ? first : packs + 1;
    auto next_signs = [&] {
        unsigned signs = signs_of(phase);
        phase += advance, phase = min(phase, phase - PERIOD);
        return signs;
    };
    // Each pack is asked for AHEAD turns early, so that loads stay in flight during the arithmetic.
    Pack<LEFT, PACK> x[AHEAD];
    Pack<RIGHT, PACK> y[AHEAD] = {};
    auto fetch = [&](int i, PLACE wanted) {
        PLACE place = min(wanted, packs - 1) * PACK;
        x[i] = load<PACK>(left + place);
        if constexpr (BOTH) y[i] = load<PACK>(right + place);
    };
    if (pack < packs) UNROLL for (int i = 0; i < AHEAD; ++i) fetch(i, pack + i * stride);
    ROLLED while (pack < packs) UNROLL for (int i = 0; i < AHEAD; ++i) if (pack < packs) {
        auto a = x[i];
        auto b = y[i];
        fetch(i, pack + AHEAD * stride);
        take(pack * PACK, next_signs(), a, b), pack += stride;
    }
    UNROLL for (int j = 0; j < PACK - 1; ++j)
        if (PLACE place = pack * PACK + j; pack == packs && place < size)
            take_carefully(place, j, signs_of(phase), widen(left[place]), BOTH ? widen(right[place]) : 0);
    mine.largest = larger(mine.largest, double(largest));
    mine.nans = nans, mine.left_out = left_out, mine.right_left_out = right_left_out;
    mine.not_finite = not_finite, mine.disagreements = disagreements;

    BlockReducer reduce;
    Totals* of_block = reinterpret_cast<Totals*>(figures + 1);
    mine = reduce(mine, THREADS);
    if (threadIdx.x == 0) of_block[blockIdx.x] = mine;
    for (int i = threadIdx.x; i < EXPONENTS; i += THREADS)
        if (counts[i]) atomicAdd(figures->exponents + i, Word(counts[i]));
    UNROLL for (int j = 0; j < PACK; ++j)
        if (sketch[j]) atomicAdd(figures->sketch + (first * PACK + j) % BUCKETS, sketch[j]);
#if BOTH
    UNROLL for (int j = 0; j < PACK; ++j)
        if (right_sketch[j]) atomicAdd(figures->right_sketch + (first * PACK + j) % BUCKETS, right_sketch[j]);
    if (threadIdx.x < CELLS) atomicMax(figures->worst + threadIdx.x, worst[threadIdx.x]);
#endif

    // The block that finishes last joins the others' totals, always in the same order.
    __threadfence();
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(&figures->finished, 1) == gridDim.x - 1)) return;
    __threadfence();
    mine = Totals();
    for (int block = threadIdx.x; block < gridDim.x; block += THREADS) {
        Totals other;
        UNROLL for (int k = 0; k < WORDS<Totals>; ++k) words(other)[k] = __ldcg(words(of_block[block]) + k);
        mine = merge(mine, other);
    }
    mine = reduce(mine, THREADS);
    if (threadIdx.x == 0) figures->totals = mine;
#if BOTH
    if (Word key = threadIdx.x < CELLS ? __ldcg(figures->worst + threadIdx.x) : 0) {
        PLACE place = figures->worst[threadIdx.x] = LOW - (key & LOW);
        figures->worst_left[threadIdx.x] = widen(left[place]);
        figures->worst_right[threadIdx.x] = widen(right[place]);
    }
#endif
}
