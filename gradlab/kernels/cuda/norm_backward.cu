// With unit = (x - mean) scale, dz the gradient before the activation, and g = dz weight:
//   dx = scale (g - mean(g) - unit mean(g unit)),  dbias = sum(dz),  dweight = sum(dz unit).
// The last two are left as partial sums, for sum_partials.cu.
// Settings: as in norm_forward.cu.
#include "affine.cuh"

constexpr bool LEARNS = WEIGHT || BIAS;
constexpr bool ONE_WEIGHT = LAYOUT == PLANES || LAYOUT == COLUMNS;  // for a whole set, so it is applied last
// `unit` is left unscaled, and its sums are scaled in its place. Wider types need the range.
constexpr bool SCALES_SUMS = is_narrow<T> && LAYOUT != ROWS;

struct Backward : Op {
    using Summary = Sums;
    T* dx;
    PARAMETER *dweight, *dbias;
    Wide* partials;  // pairs of dbias and dweight; null if a set's sums are all that they need
    const Wide *means, *variances;
    Wide eps, parameter, share;
    Index width;
    Parameters parameters;
    struct Given { Affine affine; Wide mean[SETS_HELD], variance[SETS_HELD]; } given;
    Wide unit[PACKS][VEC], dz[PACKS][VEC], g[PACKS][VEC], scale[SETS_HELD];
    Sums averages[SETS_HELD];
    Sums of_column[PACKS][VEC];  // a thread meets the same columns in every row

    INLINE Given fetch(const Place& place) const {
        Given next = {parameters.of_tile(place)};
        FOR_SETS(i)
            next.mean[i] = CENTRED ? means[place.set_of(i)] : 0, next.variance[i] = variances[place.set_of(i)];
        return next;
    }

    INLINE void read(const Place& place, Tile (&tiles)[2]) {
        FOR_SETS(i) scale[i] = place.has(0) ? inverse_root(given.variance[i] + eps) : 0;
        reread(place, tiles);
    }

    INLINE void reread(const Place& place, Tile (&tiles)[2]) {
        FOR_PACKS(j) {
            Affine affine = parameters.of_pack(place, j, given.affine);
            FOR_ITEMS(i) {
                Wide centred = place.distance(tiles[0], j, i, given.mean[i % SETS_HELD]);
                Wide dy = place.item(tiles[1], j, i);
                unit[j][i] = SCALES_SUMS ? centred : centred * scale[i % SETS_HELD];
                dz[j][i] = backward(affine(centred, scale[i % SETS_HELD], i), dy, parameter);
                g[j][i] = ONE_WEIGHT ? dz[j][i] : dz[j][i] * affine.weight(i);
            }
        }
    }

    INLINE void summarise(const Place& place, Sums (&totals)[SETS_HELD]) {
        Sums sums[SETS_HELD];
        FOR_PACKS(j) FOR_ITEMS(i) {
            add(sums[i % SETS_HELD], LAYOUT == ROWS ? g[j][i] : dz[j][i], unit[j][i]);
            if (LAYOUT == ROWS) add(of_column[j][i], dz[j][i], unit[j][i]);
        }
        if (SCALES_SUMS) FOR_SETS(i) sums[i].weighted *= scale[i];
        if (!place.has(0)) FOR_SETS(i) sums[i] = {};  // it was given another set's weight, which may be NaN
        if (LAYOUT == GROUPS) {
            Sums of_strip = reduce_warp(sums[0], STRIP);
            if (place.at_work && threadIdx.x % STRIP == 0) save(place.strip, of_strip);
            if (place.has(0)) sums[0] = times(sums[0], given.affine.weight(0));
        }
        FOR_SETS(i) totals[i] = LAYOUT == COLUMNS ? merge(totals[i], sums[i]) : sums[i];
    }

    INLINE void finish(const Place& place, Sums (&sums)[SETS_HELD]) {
        FOR_SETS(i) {
            if (ONE_WEIGHT && place.leads(i)) save(place.set_of(i), sums[i]);
            averages[i] = times(sums[i], share);
        }
    }

    INLINE void write(const Place& place) {
        FOR_PACKS(j) {
            Wide out[VEC];
            FOR_ITEMS(i) {
                Sums average = averages[i % SETS_HELD];
                if (SCALES_SUMS) average.weighted *= scale[i % SETS_HELD];
                Wide projected = g[j][i] - (CENTRED ? average.plain : 0) - unit[j][i] * average.weighted;
                out[i] = (FIXED ? g[j][i] : projected) *
                         (scale[i % SETS_HELD] * (ONE_WEIGHT ? given.affine.weight(i) : 1));
            }
            place.write(dx, j, out);
        }
    }

    // One row of partial sums for each team, or for each block where it holds several.
    INLINE void conclude(const Place& place, Index row) {
        if constexpr (LAYOUT == ROWS && LEARNS) FOR_PACKS(j) {
            if constexpr (LANES < THREADS) reduce_strided(of_column[j], LANES);
            Wide pairs[2 * VEC];
            FOR_ITEMS(i) {
                pairs[2 * i] = BIAS ? of_column[j][i].plain : 0;
                pairs[2 * i + 1] = WEIGHT ? of_column[j][i].weighted : 0;
            }
            Index column = place.parameter + j * place.step;
            Wide* first = partials + 2 * (row * width + column);
            if constexpr (RAGGED)
                FOR_ITEMS(i) store(first + 2 * i, Pack<Wide, 2>{pairs[2 * i], pairs[2 * i + 1]}, place.has(j, i));
            else if (threadIdx.x < LANES && place.has(j)) store(first, Pack<Wide, 2 * VEC>::of(pairs));
        }
    }

    INLINE void save(Index index, Sums sums) {
        if (LEARNS && partials) return store(partials + 2 * index, Pack<Wide, 2>{sums.plain, sums.weighted});
        if (ONE_WEIGHT && WEIGHT) dweight[index] = convert<PARAMETER>(sums.weighted);
        if (ONE_WEIGHT && BIAS) dbias[index] = convert<PARAMETER>(sums.plain);
    }
    static INLINE void add(Sums& sums, Wide term, Wide unit) {
        sums.plain += term, sums.weighted += term * unit;
    }
    static INLINE Sums times(Sums sums, Wide factor) { return {sums.plain * factor, sums.weighted * factor}; }
};

KERNEL norm_backward(Tiling tiling, void* mail, T* __restrict__ dx, PARAMETER* dweight, PARAMETER* dbias,
                     Wide* partials, const T* __restrict__ x, const T* __restrict__ dy,
                     const PARAMETER* __restrict__ weights, const PARAMETER* __restrict__ biases,
                     const Wide* means, const Wide* variances, Wide eps, Wide parameter, Wide share) {
    Backward op{{}, dx, dweight, dbias, partials, means, variances, eps, parameter, share, tiling.set_stride,
                {weights, biases}};
    sweep(op, Inputs<2>{x, dy}, tiling, mail);
}
