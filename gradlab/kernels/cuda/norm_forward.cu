// Settings: those of the sweep and affine.cuh, ACTIVATION, CENTRED (not RMS), FIXED (statistics are given),
// RESIDUAL (a tensor that lies as x does is added before the activation).
#include "affine.cuh"

struct Moments { Wide count = 0, mean = 0, squares = 0; };  // squares of the distances from the mean

// Chan's update.
INLINE Moments merge(Moments a, Moments b) {
    Wide count = a.count + b.count;
    if (!CENTRED) return {count, 0, a.squares + b.squares};
    Wide gap = b.mean - a.mean, shift = gap * (a.count ? b.count * reciprocal(count) : 1);
    return {count, a.mean + shift, a.squares + b.squares + shift * a.count * gap};
}

struct Forward : Op {
    using Summary = Moments;
    T* y;
    Inputs<1> residual;
    Wide *means, *variances;
    Wide eps, parameter;
    Parameters parameters;
    Affine given;
    Tile x;
    Wide mean[SETS_HELD], scale[SETS_HELD];

    INLINE Affine fetch(const Place& place) const { return parameters.of_tile(place); }

    INLINE void read(const Place&, Tile (&tiles)[1]) { FOR_PACKS(j) x[j] = tiles[0][j]; }

    INLINE void reread(const Place& place, Tile (&tiles)[1]) { read(place, tiles); }

    // Sums of distances from a guess at the mean: that of the earlier tiles, if there were any. Even at its
    // worst, a thread's first element costs only the bits of its count, which a 16-bit type can spare.
    INLINE void summarise(const Place& place, Moments (&moments)[SETS_HELD]) {
        Wide count[SETS_HELD], share[SETS_HELD];
        FOR_SETS(i) {
            count[i] = moments[RAGGED ? i : 0].count + place.elements(i);
            share[i] = reciprocal(fmax(count[i], Wide(1)));
        }
        Wide guess[SETS_HELD] = {}, error[SETS_HELD] = {}, squares[SETS_HELD] = {};
        if (CENTRED && moments[0].count) FOR_SETS(i) guess[i] = moments[i].mean;
        else if (CENTRED && is_narrow<T>) FOR_SETS(i) guess[i] = place.begin ? x[0][VEC - 1] : place.item(x, 0, i);
        else if (CENTRED) FOR_PACKS(j) FOR_ITEMS(i) guess[i % SETS_HELD] += place.item(x, j, i) * share[i % SETS_HELD];
        FOR_PACKS(j) FOR_ITEMS(i) {
            Wide distance = place.distance(x, j, i, guess[i % SETS_HELD]);
            if (CENTRED) error[i % SETS_HELD] += distance;
            squares[i % SETS_HELD] += distance * distance;
        }
        FOR_SETS(i) {
            Wide drift = error[i] * share[i], about_mean = moments[i].squares + (squares[i] - drift * error[i]);
            moments[i] = {count[i], guess[i] + drift, about_mean < 0 ? 0 : about_mean};
        }
    }

    INLINE void finish(const Place& place, Moments (&moments)[SETS_HELD]) {
        FOR_SETS(i) {
            Index set = place.set_of(i);
            Wide variance = FIXED ? variances[set] : moments[i].squares * reciprocal(moments[i].count);
            mean[i] = FIXED ? means[set] : CENTRED ? moments[i].mean : 0;
            scale[i] = inverse_root(variance + eps);
            if (!FIXED && place.leads(i)) means[set] = mean[i], variances[set] = variance;
        }
    }

    INLINE void anticipate(const Place& place) const { if (RESIDUAL) residual.prefetch(place); }

    INLINE void write(const Place& place) {
        Tile added[1];
        if (RESIDUAL) residual.read(place, added);
        FOR_PACKS(j) {
            Affine affine = parameters.of_pack(place, j, given);
            Wide out[VEC];
            FOR_ITEMS(i) {
                Wide normal = affine(x[j][i] - mean[i % SETS_HELD], scale[i % SETS_HELD], i);
                out[i] = forward(RESIDUAL ? normal + added[0][j][i] : normal, parameter);
            }
            place.write(y, j, out);
        }
    }
};

KERNEL norm_forward(Tiling tiling, void* mail, T* __restrict__ y, const T* __restrict__ x, const T* residual,
                    const PARAMETER* __restrict__ weights, const PARAMETER* __restrict__ biases, Wide* means,
                    Wide* variances, Wide eps, Wide parameter) {
    Forward op{{}, y, {residual}, means, variances, eps, parameter, {weights, biases}};
    sweep(op, Inputs<1>{x}, tiling, mail);
}
