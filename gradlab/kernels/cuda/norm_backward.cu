// With unit = (x - mean) scale, dz the gradient before the activation, and g = dz weight:
//   dx = scale (g - mean(g) - unit mean(g unit)),  dbias = sum(dz),  dweight = sum(dz unit).
// The last two are left as partial sums, for sum_partials.cu. Settings: as in norm_forward.cu.
#include "affine.cuh"

constexpr bool LEARNS = WEIGHT || BIAS;

struct Backward {
    using Summary = Sums;
    static constexpr bool REDUCES = true;
    const Team& team;
    T* dx;
    Wide* partials;  // pairs of dbias and dweight
    const Wide *means, *variances;
    Wide eps, parameter, share;
    Affine affine;
    Wide unit[PACKS][VEC], g[PACKS][VEC], mean[SETS_HELD], variance[SETS_HELD], scale[SETS_HELD];
    Sums averages[SETS_HELD];
    Sums of_column[PACKS][VEC];  // a thread meets the same columns in every row

    INLINE void prepare(const Place& place) {
        affine.begin_tile(place);
        Index set = place.packs ? place.set : 0;
        UNROLL for (int i = 0; i < SETS_HELD; ++i)
            mean[i] = CENTRED ? means[set + i] : 0, variance[i] = variances[set + i];
    }

    INLINE void read(const Place& place, Tile (&tiles)[2], Sums (&sums)[SETS_HELD], bool fresh) {
        UNROLL for (int i = 0; i < SETS_HELD; ++i) scale[i] = inverse_root(variance[i] + eps);
        UNROLL for (int j = 0; j < PACKS; ++j) FOR_ITEMS(i) unit[j][i] = g[j][i] = 0;
        FOR_PACKS(j, place) {
            affine.begin_pack(place, j);
            FOR_ITEMS(i) {
                Wide u = unit[j][i] = (tiles[0][j][i] - mean[i % SETS_HELD]) * scale[i % SETS_HELD];
                Wide dz = backward(affine(u, i), tiles[1][j][i], parameter);
                g[j][i] = dz * affine.weight(i);
                add(sums[i % SETS_HELD], LAYOUT == ROWS ? g[j][i] : dz, u);
                if (LAYOUT == ROWS && fresh) add(of_column[j][i], dz, u);
            }
        }
        if (LAYOUT == ROWS && STREAMED && fresh) save_columns(place, place.set != team.index);
        if (LAYOUT == GROUPS) {
            int lanes = 1 << team.tiling.strip_bits;
            Sums of_strip = reduce_warp(sums[0], lanes);
            if (fresh && place.packs && (threadIdx.x & (lanes - 1)) == 0) save(place.strip, of_strip);
            sums[0] = place.packs ? times(sums[0], affine.weight(0)) : Sums{};
        }
    }

    INLINE void finish(const Place& place, Sums (&sums)[SETS_HELD]) {
        constexpr bool ONE_WEIGHT = LAYOUT == PLANES || LAYOUT == COLUMNS;  // so it was left out of the sums
        if (ONE_WEIGHT && STREAMED) affine.begin_tile(place);  // the last round may have passed this thread by
        UNROLL for (int i = 0; i < SETS_HELD; ++i) {
            if (ONE_WEIGHT && place.leads) save(place.set + i, sums[i]);
            averages[i] = times(sums[i], ONE_WEIGHT ? share * affine.weight(i) : share);
        }
    }

    INLINE void write(const Place& place) {
        FOR_PACKS(j, place) {
            Wide out[VEC];
            FOR_ITEMS(i) {
                Sums average = averages[i % SETS_HELD];
                Wide centred = g[j][i] - (CENTRED ? average.plain : 0);
                out[i] = scale[i % SETS_HELD] * (FIXED ? g[j][i] : centred - unit[j][i] * average.weighted);
            }
            store(dx + place.offset + j * place.step, out);
        }
    }

    // Each team has a row of partial sums to itself.
    INLINE void save_columns(const Place& place, bool adding) {
        Index first = team.index * team.tiling.set_stride + place.parameter;
        if (LEARNS) FOR_PACKS(j, place) {
            Wide *to = partials + 2 * (first + j * place.step), pairs[2 * VEC];
            FOR_ITEMS(i) {
                Sums sums = of_column[j][i];
                if (adding) sums = merge(sums, {to[2 * i], to[2 * i + 1]});
                pairs[2 * i] = BIAS ? sums.plain : 0, pairs[2 * i + 1] = WEIGHT ? sums.weighted : 0;
                of_column[j][i] = {};
            }
            store(to, pairs);
        }
    }

    INLINE void save(Index index, Sums sums) {
        if (LEARNS) store<2, Wide, Wide>(partials + 2 * index, {sums.plain, sums.weighted});
    }
    static INLINE void add(Sums& sums, Wide term, Wide unit) { sums.plain += term, sums.weighted += term * unit; }
    static INLINE Sums times(Sums sums, Wide factor) { return {sums.plain * factor, sums.weighted * factor}; }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
norm_backward(Tiling tiling, Sums* mail, T* dx, Wide* partials, const T* x, const T* dy, const PARAMETER* weights,
              const PARAMETER* biases, const Wide* means, const Wide* variances, Wide eps, Wide parameter, Wide share) {
    Team team(tiling);
    Backward op{team, dx, partials, means, variances, eps, parameter, share, {weights, biases}};
    sweep(op, Reader<2>{x, dy}, team, mail);
    if (LAYOUT == ROWS && !STREAMED) op.save_columns(team.locate(team.index, 0), false);
}
