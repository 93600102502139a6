// A thread's own ring of tiles in shared memory, in which a tile is requested STAGES steps before it is read.
// Unlike ring.cuh it needs no contiguous strips. Settings: STAGES.
#pragma once
#include "eviction.cuh"
#include "tiles.cuh"

template <int N> struct Queue {
    Inputs<N> inputs;
    unsigned first, stride, current;  // the address of the thread's first pack in stage 0, and in this step's

    INLINE explicit Queue(Inputs<N> inputs) : inputs(inputs) {
        extern __shared__ __align__(128) char staging[];
        // Before CUDA 13.4, a cp.async with a cache hint compiles to an illegal instruction if any term of its
        // address is the same for the whole warp. Shuffles hide that from the compiler.
        const unsigned neighbours = __cvta_generic_to_shared(staging) + (threadIdx.x ^ 1) * 16;
        first = current = __shfl_xor_sync(~0u, neighbours, 1);
        stride = __shfl_xor_sync(~0u, neighbours + N * PACKS * THREADS * 16, 1) - first;
    }

    INLINE void read(const Place& place, Tile (&tiles)[N]) const {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
        FOR_PACKS(j) UNROLL for (int k = 0; k < N; ++k) {
            const T* pack = static_cast<T*>(__cvta_shared_to_generic(address(k, j)));
            tiles[k][j] = place.has(j) ? load<VEC>(pack) : Pack<T, VEC>{};
        }
    }

    // Replaces the tile of this step, which must have been used.
    INLINE void request(const Place& place, bool is_last_use) const {
        const unsigned long long policy = eviction_policy(is_last_use);
        FOR_PACKS(j) UNROLL for (int k = 0; k < N; ++k) if (place.has(j))
            asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(address(k, j)),
                         "l"(source(place, k, j)), "l"(policy) : "memory");
    }

    // Into L2 only.
    INLINE void prefetch(const Place& place) const {
        FOR_PACKS(j) UNROLL for (int k = 0; k < N; ++k) if (place.has(j))
            asm volatile("prefetch.global.L2::evict_last [%0];" ::"l"(source(place, k, j)));
    }

    INLINE void step() {
        asm volatile("cp.async.commit_group;" ::: "memory");
        current += stride;
        if (current == first + STAGES * stride) current = first;
    }

private:
    INLINE unsigned address(int input, int j) const { return current + (input * PACKS + j) * THREADS * 16; }
    INLINE const T* source(const Place& place, int input, int j) const {
        return inputs.tensors[input] + place.offset + j * place.step;
    }
};
