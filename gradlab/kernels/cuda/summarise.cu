// What a recording or a watch keeps of a tensor, in one pass: its figures, and its rows' sketches or a sample.
// Settings: STORED, THREADS, ALIGNED (each row starts on a pack), and SIGNS_0 and SIGNS_1, whose bits are on
// where an element of a chunk is added to that sum, and off where it is taken from it.
#define T double
#include "reduce.cuh"

using Sum = decltype(widen(STORED{}));
constexpr int VEC = 8, LANES = 8;  // a chunk is a pack in each of so many threads

struct Figures { double squares = 0, largest = 0, nans = 0, infs = 0, masks = 0, nonzero = 0, subnormal = 0; };

INLINE Figures merge(Figures a, Figures b) {
    Figures sum;
    UNROLL for (int k = 0; k < WORDS<Figures>; ++k) words(sum)[k] = words(a)[k] + words(b)[k];
    sum.largest = fmax(a.largest, b.largest);
    return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS)
summarise(Figures* of_block, Sum* sketch, STORED* sample, const STORED* __restrict__ x, Index rows, Index width,
          Index samples, Index step, double mask_level, double smallest_normal) {
    const Index thread = Index(blockIdx.x) * THREADS + threadIdx.x, threads = Index(gridDim.x) * THREADS;
    ROLLED for (Index i = thread; i < samples; i += threads) sample[i] = x[i * step];

    const int lane = threadIdx.x % LANES;
    const Index in_row = (width + VEC * LANES - 1) / (VEC * LANES), chunks = rows * in_row;
    const unsigned signs[2] = {unsigned(SIGNS_0 >> lane * VEC), unsigned(SIGNS_1 >> lane * VEC)};
    const Sum level = mask_level, least = smallest_normal;
    double squares = 0;
    Sum largest = 0;
    unsigned nans = 0, infs = 0, masks = 0, nonzero = 0, normal = 0;
    // A warp's threads leave together, since they shuffle.
    ROLLED for (Index chunk = thread / LANES; chunk - threadIdx.x % 32 / LANES < chunks; chunk += threads / LANES) {
        const Index row = rows > 1 ? chunk / in_row : 0, column = ((chunk - row * in_row) * LANES + lane) * VEC;
        const Index left = chunk < chunks ? width - column : 0;
        const STORED* first = x + row * width + column;
        Sum values[VEC] = {}, sums[2] = {};
        if (ALIGNED && left >= VEC) {
            auto pack = load<VEC>(first);
            UNROLL for (int i = 0; i < VEC; ++i) values[i] = pack[i];
        } else UNROLL for (int i = 0; i < VEC; ++i) if (i < left) values[i] = widen(first[i]);
        Sum any = 0;
        UNROLL for (int i = 0; i < VEC; ++i) any = fma(values[i], Sum(0), any);
        if (any != any) UNROLL for (int i = 0; i < VEC; ++i) if (!isfinite(values[i]))
            nans += isnan(values[i]), infs += isinf(values[i]), masks += values[i] < 0, values[i] = 0;
        UNROLL for (Sum value : values) {
            squares += double(value) * value, largest = fmax(largest, fabs(value));
            nonzero += value != 0, normal += fabs(value) >= least;
        }
        if (!sketch) continue;
        UNROLL for (int i = 0; i < VEC; ++i) if (values[i] > level)
            UNROLL for (int k = 0; k < 2; ++k) sums[k] += signs[k] >> i & 1 ? values[i] : -values[i];
        UNROLL for (int distance = 1; distance < LANES; distance *= 2)
            UNROLL for (int k = 0; k < 2; ++k) sums[k] += __shfl_xor_sync(~0u, sums[k], distance);
        if (!lane && chunk < chunks) store(sketch + 2 * chunk, Pack<Sum, 2>{sums[0], sums[1]});
    }
    Figures mine = {squares, largest};
    mine.nans = nans, mine.infs = infs, mine.masks = masks, mine.nonzero = nonzero, mine.subnormal = nonzero - normal;
    Figures total = BlockReducer()(mine, THREADS);
    if (threadIdx.x == 0) of_block[blockIdx.x] = total;
}
