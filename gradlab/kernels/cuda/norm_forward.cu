// Settings: those of sweep.cuh and affine.cuh, T, ACTIVATION, CENTRED (not RMS), FIXED (statistics are given).
#include "affine.cuh"

struct Moments { Wide count = 0, mean = 0, squares = 0; };  // squares of the distances from the mean

// Chan's update.
INLINE Moments merge(Moments a, Moments b) {
    Wide count = a.count + b.count;
    if (!CENTRED) return {count, 0, a.squares + b.squares};
    Wide gap = b.mean - a.mean, shift = gap * (a.count ? b.count * reciprocal(count) : 1);
    return {count, a.mean + shift, a.squares + b.squares + shift * a.count * gap};
}

struct Forward {
    using Summary = Moments;
    static constexpr bool REDUCES = !FIXED;
    T* y;
    Wide *means, *variances;
    Wide eps, parameter;
    Affine affine;
    Tile x;
    Wide mean[SETS_HELD], scale[SETS_HELD];

    INLINE void prepare(const Place& place) { affine.begin_tile(place); }

    // Two passes over the registers. The second also finds the rounding error of the first.
    INLINE void read(const Place& place, Tile (&tiles)[1], Moments (&moments)[SETS_HELD], bool) {
        Wide count = place.packs * (VEC / SETS_HELD), share = reciprocal(fmax(count, Wide(1)));
        Wide guess[SETS_HELD] = {}, error[SETS_HELD] = {};
        UNROLL for (int j = 0; j < PACKS; ++j) {  // absent packs are zero
            x[j] = tiles[0][j];
            if (CENTRED) FOR_ITEMS(i) guess[i % SETS_HELD] += x[j][i] * share;
        }
        FOR_PACKS(j, place) FOR_ITEMS(i) {
            Wide distance = x[j][i] - guess[i % SETS_HELD];
            if (CENTRED) error[i % SETS_HELD] += distance;
            moments[i % SETS_HELD].squares += distance * distance;
        }
        UNROLL for (int i = 0; i < SETS_HELD; ++i) {
            Wide drift = error[i] * share, squares = moments[i].squares - drift * error[i];
            moments[i] = {count, guess[i] + drift, squares < 0 ? 0 : squares};
        }
    }

    INLINE void finish(const Place& place, Moments (&moments)[SETS_HELD]) {
        UNROLL for (int i = 0; i < SETS_HELD; ++i) {
            Wide variance = moments[i].squares / moments[i].count;
            mean[i] = moments[i].mean;
            if (FIXED && place.packs) mean[i] = means[place.set + i], variance = variances[place.set + i];
            if (!FIXED && place.leads) means[place.set + i] = mean[i], variances[place.set + i] = variance;
            scale[i] = inverse_root(variance + eps);
        }
    }

    INLINE void write(const Place& place) {
        FOR_PACKS(j, place) {
            affine.begin_pack(place, j);
            Wide out[VEC];
            FOR_ITEMS(i) {
                Wide unit = (x[j][i] - mean[i % SETS_HELD]) * scale[i % SETS_HELD];
                out[i] = forward(affine(unit, i), parameter);
            }
            store(y + place.offset + j * place.step, out);
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
norm_forward(Tiling tiling, Moments* mail, T* y, const T* x, const PARAMETER* weights, const PARAMETER* biases,
             Wide* means, Wide* variances, Wide eps, Wide parameter) {
    Team team(tiling);
    Forward op{y, means, variances, eps, parameter, {weights, biases}};
    sweep(op, Reader<1>{x}, team, mail);
}
