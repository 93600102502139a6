// A ring of tiles in shared memory, filled by Hopper's copy engine while the threads work.
// Each warp has its own, and each strip is one copy. Settings: STAGES.
#pragma once
#include "eviction.cuh"
#include "tiles.cuh"

// On sm_120 a copy into shared::cluster calls the driver, which then reserves gigabytes. CUDA 12.8 brought
// both that card and the way round it.
#if __CUDA_ARCH__ >= 1000
#define OWN_SHARED_MEMORY "shared::cta"
#else
#define OWN_SHARED_MEMORY "shared::cluster"
#endif

template <int N> struct Ring {
    Inputs<N> inputs;

    INLINE explicit Ring(Inputs<N> inputs) : inputs(inputs) {
        if (threadIdx.x % 32 < STAGES)
            asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier(threadIdx.x % 32)),
                         "n"(32 / STRIP));
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }

    // The tile that was there before must have been used, not only read: the engine does not wait for loads.
    INLINE void request(const Place& place, unsigned turn) const {
        __syncwarp();
        if (threadIdx.x % STRIP) return;
        unsigned stage = turn % STAGES, bytes = place.rest * 16;
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier(stage)), "r"(bytes * N)
                     : "memory");
        if (bytes) UNROLL for (int k = 0; k < N; ++k)
            asm volatile(
                "cp.async.bulk." OWN_SHARED_MEMORY ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
                " [%0], [%1], %2, [%3], %4;"
                ::"r"(address(tile(stage, k))), "l"(inputs.tensors[k] + place.offset), "r"(bytes),
                "r"(barrier(stage)), "l"(eviction_policy(true)) : "memory");
    }

    // Into L2 only.
    INLINE void prefetch(const Place& place) const {
        if (threadIdx.x % STRIP == 0 && place.rest) UNROLL for (int k = 0; k < N; ++k)
            asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
                         ::"l"(inputs.tensors[k] + place.offset), "r"(place.rest * 16), "l"(eviction_policy(false)));
    }

    INLINE void await(unsigned turn) const {
        for (unsigned arrived = 0; !arrived;)
            asm volatile(
                "{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                : "=r"(arrived)
                : "r"(barrier(turn % STAGES)), "r"(turn / STAGES % 2)
                : "memory");
    }

    INLINE void read(const Place& place, unsigned turn, Tile (&tiles)[N]) const {
        FOR_PACKS(j) UNROLL for (int k = 0; k < N; ++k) tiles[k][j] = place.read(tile(turn % STAGES, k), j);
    }

private:
    static INLINE const T* tile(int stage, int input) {
        extern __shared__ __align__(128) char staging[];
        int lane = threadIdx.x % STRIP, first = ((stage * N + input) * THREADS + threadIdx.x - lane) * PACKS;
        return reinterpret_cast<T*>(staging) + (first + lane) * VEC;
    }
    static INLINE unsigned barrier(int stage) {
        __shared__ unsigned long long barriers[THREADS / 32][STAGES];
        return address(&barriers[threadIdx.x / 32][stage]);
    }
    static INLINE unsigned address(const void* shared) { return __cvta_generic_to_shared(shared); }
};
