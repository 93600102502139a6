// A set waits in the shared memory of one cluster of blocks, which write their summaries into each other's.
// Several clusters share each processor, so some use memory while others reduce. Settings: CLUSTER_BLOCKS.
#pragma once
#include "ring.cuh"

// The blocks must have arrived at the cluster's barrier once, which shows that all of them have started.
template <class Summary> INLINE Summary reduce_cluster(Summary mine, int block) {
    constexpr int WARPS = CLUSTER_BLOCKS * THREADS / 32;
    __shared__ Wide of_warp[WARPS][WORDS<Summary>];
    const int lane = threadIdx.x % 32;
    mine = reduce_warp(mine, 32);
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
    if (lane < CLUSTER_BLOCKS) {
        Wide* theirs;
        asm("mapa.u64 %0, %1, %2;" : "=l"(theirs) : "l"(of_warp[(block * THREADS + threadIdx.x) / 32]), "r"(lane));
        UNROLL for (int k = 0; k < WORDS<Summary>; ++k) theirs[k] = words(mine)[k];
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
    Summary total;
    UNROLL for (int first = 0; first < WARPS; first += 32)
        if (first + lane < WARPS) total = merge(total, reinterpret_cast<Summary*>(of_warp)[first + lane]);
    return reduce_warp(total, 32);
}

template <class Kernel, int N> INLINE void sweep(Kernel& op, Inputs<N> inputs, const Tiling& tiling, void*) {
    asm volatile("barrier.cluster.arrive.relaxed.aligned;");
    const int block = blockIdx.x % CLUSTER_BLOCKS;
    const Place place = locate(tiling, blockIdx.x / CLUSTER_BLOCKS, block * THREADS + threadIdx.x);
    typename Kernel::Summary total[1];
    Tile tiles[N];
    Ring<N> ring(inputs);

    op.given = op.fetch(place);  // first, because a load queues behind the ring's copies
    ring.request(place, 0);
    ring.await(0);
    ring.read(place, 0, tiles);
    op.read(place, tiles);
    op.summarise(place, total);
    op.anticipate(place);
    total[0] = reduce_cluster(total[0], block);
    op.finish(place, total);
    ring.read(place, 0, tiles);
    op.reread(place, tiles);
    op.write(place);
}
