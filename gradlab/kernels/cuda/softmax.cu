// Softmax over rows. Settings: those of sweep.cuh, T, LOG, BACKWARD.
#include "sweep.cuh"

// The sum of exp(x - peak). The peak starts finite, so that an entry of -inf makes no NaN.
struct Mass { Wide peak = IS_DOUBLE ? -1.7976931348623157e308 : -3.4028234663852886e38, sum = 0; };

INLINE Mass merge(Mass a, Mass b) {
    Wide decay = exponential(-fabs(a.peak - b.peak));
    return a.peak > b.peak ? Mass{a.peak, a.sum + b.sum * decay} : Mass{b.peak, b.sum + a.sum * decay};
}

struct Forward {
    using Summary = Mass;
    static constexpr bool REDUCES = true;
    T* y;
    Wide held[PACKS][VEC], own_peak;
    Mass row;

    INLINE void prepare(const Place&) {}

    INLINE void read(const Place& place, Tile (&tiles)[1], Mass (&mass)[1], bool) {
        own_peak = mass[0].peak;
        FOR_PACKS(j, place) FOR_ITEMS(i) own_peak = fmax(own_peak, tiles[0][j][i]);
        mass[0].peak = own_peak;
        UNROLL for (int j = 0; j < PACKS; ++j) {
            Wide sum = 0;
            FOR_ITEMS(i) {
                Wide x = tiles[0][j][i], power = exponential(x - own_peak);
                held[j][i] = LOG ? x : power;
                sum += power;
            }
            if (j < place.packs) mass[0].sum += sum;
        }
    }

    INLINE void finish(const Place&, Mass (&mass)[1]) { row = mass[0]; }

    INLINE void write(const Place& place) {
        Wide term = LOG ? log(row.sum) : exponential(own_peak - row.peak) / row.sum;
        FOR_PACKS(j, place) {
            Wide out[VEC];
            FOR_ITEMS(i) out[i] = LOG ? held[j][i] - row.peak - term : held[j][i] * term;
            store(y + place.offset + j * place.step, out);
        }
    }
};

struct Backward {
    using Summary = Sums;
    static constexpr bool REDUCES = true;
    T* dx;
    Tile y, dy;
    Wide total;

    INLINE void prepare(const Place&) {}

    INLINE void read(const Place&, Tile (&tiles)[2], Sums (&sums)[1], bool) {
        UNROLL for (int j = 0; j < PACKS; ++j) {  // absent packs are zero
            y[j] = tiles[0][j], dy[j] = tiles[1][j];
            FOR_ITEMS(i) sums[0].plain += LOG ? dy[j][i] : dy[j][i] * y[j][i];
        }
    }

    INLINE void finish(const Place&, Sums (&sums)[1]) { total = sums[0].plain; }

    INLINE void write(const Place& place) {
        FOR_PACKS(j, place) {
            Wide out[VEC];
            FOR_ITEMS(i) out[i] = LOG ? dy[j][i] - exponential(y[j][i]) * total : y[j][i] * (dy[j][i] - total);
            store(dx + place.offset + j * place.step, out);
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
softmax(Tiling tiling, void* mail, T* out, const T* in, const T* dy) {
    Team team(tiling);
#if BACKWARD
    Backward op{out};
    sweep(op, Reader<2>{in, dy}, team, static_cast<Sums*>(mail));
#else
    Forward op{out};
    sweep(op, Reader<1>{in}, team, static_cast<Mass*>(mail));
#endif
}
