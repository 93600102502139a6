// Softmax over rows. Settings: those of the sweep, LOG, BACKWARD.
#include "sweep.cuh"

// The sum of exp(x - peak). The peak starts finite, so that an entry of -inf makes no NaN.
constexpr Wide LOWEST = IS_DOUBLE ? -1.7976931348623157e308 : -3.4028234663852886e38;
#define INFINITE Wide(__int_as_float(0x7f800000))
struct Mass { Wide peak = LOWEST, sum = 0; };

INLINE Mass merge(Mass a, Mass b) {
    Wide decay = exponential(-fabs(a.peak - b.peak));
    return a.peak > b.peak ? Mass{a.peak, a.sum + b.sum * decay} : Mass{b.peak, b.sum + a.sum * decay};
}

struct Forward : Op {
    using Summary = Mass;
    T* y;
    Wide x[PACKS][VEC], powers[PACKS][VEC], own_peak;
    Mass row;

    INLINE void read(const Place& place, Tile (&tiles)[1]) {
        own_peak = LOWEST;
        FOR_PACKS(j) {
            Wide peak = LOWEST;
            FOR_ITEMS(i) peak = fmax(peak, x[j][i] = RAGGED && !place.has(j, i) ? -INFINITE : tiles[0][j][i]);
            if (place.has(j)) own_peak = fmax(own_peak, peak);
        }
        FOR_PACKS(j) FOR_ITEMS(i) powers[j][i] = exponential(x[j][i] - own_peak);
    }

    INLINE void reread(const Place& place, Tile (&tiles)[1]) { read(place, tiles); }

    INLINE void summarise(const Place& place, Mass (&mass)[1]) {
        mass[0].peak = own_peak;
        FOR_PACKS(j) {
            Wide sum = powers[j][0];
            FOR_ITEMS(i) if (i) sum += powers[j][i];
            if (place.has(j)) mass[0].sum += sum;
        }
    }

    INLINE void finish(const Place&, Mass (&mass)[1]) { row = mass[0]; }

    INLINE void write(const Place& place) {
        Wide term = LOG ? log(row.sum) : exponential(own_peak - row.peak) / row.sum;
        FOR_PACKS(j) {
            Wide out[VEC];
            FOR_ITEMS(i) out[i] = LOG ? x[j][i] - row.peak - term : powers[j][i] * term;
            place.write(y, j, out);
        }
    }
};

struct Backward : Op {
    using Summary = Sums;
    T* dx;
    Tile y, dy;
    Wide total;

    INLINE void read(const Place&, Tile (&tiles)[2]) { FOR_PACKS(j) y[j] = tiles[0][j], dy[j] = tiles[1][j]; }

    INLINE void reread(const Place& place, Tile (&tiles)[2]) { read(place, tiles); }

    INLINE void summarise(const Place& place, Sums (&sums)[1]) {
        FOR_PACKS(j) FOR_ITEMS(i)
            if (!RAGGED || place.has(j, i)) sums[0].plain += LOG ? dy[j][i] : dy[j][i] * y[j][i];
    }

    INLINE void finish(const Place&, Sums (&sums)[1]) { total = sums[0].plain; }

    INLINE void write(const Place& place) {
        FOR_PACKS(j) {
            Wide out[VEC];
            FOR_ITEMS(i)
                out[i] = LOG ? dy[j][i] - exponential(y[j][i]) * total : y[j][i] * (dy[j][i] - total);
            place.write(dx, j, out);
        }
    }
};

KERNEL softmax(Tiling tiling, void* mail, T* __restrict__ out, const T* __restrict__ in,
               const T* __restrict__ dy) {
#if BACKWARD
    Backward op{{}, out};
    sweep(op, Inputs<2>{in, dy}, tiling, mail);
#else
    Forward op{{}, out};
    sweep(op, Inputs<1>{in}, tiling, mail);
#endif
}
