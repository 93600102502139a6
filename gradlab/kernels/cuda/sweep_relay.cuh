// A set that spans many blocks is still read only once, because it waits in their shared memory.
//
// The workers summarise one set and hand the summary to a courier, a spare warp that exchanges it with the
// team's other blocks. Meanwhile they write an earlier set, so nobody waits for the exchange. All blocks must
// be running at once. Settings: COURIERS, one more than the sets by which writing lags.
#pragma once
#include "mail.cuh"
#include "ring.cuh"

// Named barriers between the workers and one courier: one side only signals, and the other waits. That
// orders memory too: bar.arrive synchronises with a bar.sync on the same barrier (PTX ISA, section 8.9.4).
// A desk and its two barriers are used again only after a full round of both, so no turn overtakes another.
INLINE void notify(int barrier) {
    __syncwarp();
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(THREADS + 32) : "memory");
}
INLINE void await(int barrier) {
    __syncwarp();
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREADS + 32) : "memory");
}

template <class Kernel, int N>
INLINE void sweep(Kernel& op, Inputs<N> inputs, const Tiling& tiling, void* mail) {
    using Summary = typename Kernel::Summary;
    constexpr int WORKERS = THREADS / 32, LAG = COURIERS - 1, HANDED_IN = 1, DELIVERED = HANDED_IN + COURIERS;
    // A courier's desk has a summary from each warp of workers, and then the total.
    __shared__ Wide buffer[COURIERS][WORKERS + 1][WORDS<Summary>];
    auto desk = [&](unsigned turn) { return reinterpret_cast<Summary*>(buffer[turn % COURIERS]); };

    const int blocks = tiling.blocks, block = blockIdx.x % blocks, team = blockIdx.x / blocks;
    const int teams = gridDim.x / blocks, lane = threadIdx.x % 32;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0, 32);  // so the compiler knows it is uniform
    const unsigned turns = (tiling.sets - team + teams - 1) / teams;
    auto set_in = [&](unsigned turn) { return team + Index(turn) * teams; };

    if (warp >= WORKERS) {
        const int courier = warp - WORKERS;
        for (unsigned turn = courier; turn < turns; turn += COURIERS) {
            Box<Summary>* boxes = static_cast<Box<Summary>*>(mail) + set_in(turn) * blocks;
            await(HANDED_IN + courier);
            Summary mine = reduce_warp(lane < WORKERS ? desk(courier)[lane] : Summary{}, 32);
            if (lane == 0) boxes[block].post(mine);
            Summary total = reduce_warp(receive<5>(boxes, lane, 32, blocks), 32);
            if (lane == 0) desk(courier)[WORKERS] = total;
            notify(DELIVERED + courier);
        }
        return;
    }

    // Only `lanes` threads of a block take part, so that a set is spread evenly.
    const Index slot = block * tiling.lanes + threadIdx.x;
    auto place_in = [&](unsigned turn) { return locate(tiling, set_in(turn), slot); };
    if (threadIdx.x >= tiling.lanes || !__shfl_sync(~0u, int(place_in(0).at_work), 0, 32)) {
        if (lane < COURIERS) desk(lane)[warp] = {};
        for (unsigned turn = 0; turn < turns + LAG; ++turn) {
            if (turn < turns) notify(HANDED_IN + turn % COURIERS);
            if (turn >= LAG) await(DELIVERED + (turn - LAG) % COURIERS);
        }
        return;
    }

    Ring<N> ring(inputs);
    for (int turn = 0; turn < STAGES; ++turn) ring.request(place_in(turn), turn);
    Kernel waiting[LAG];  // only what `reread` and later steps use of each is really kept
    auto given_next = op.fetch(place_in(0));

    for (unsigned turn = 0; turn < turns + LAG; ++turn) {
        op.given = given_next;
        // A whole turn early, because a load queues behind the ring's copies.
        given_next = op.fetch(place_in(turn + 1));
        Tile tiles[N];
        if (turn < turns) {
            Place place = place_in(turn);
            Summary part[1];
            ring.await(turn);
            // The ring has no room yet for the set that this turn will request, but L2 has.
            if (STREAMED && turn >= LAG) ring.prefetch(place_in(turn - LAG + STAGES));
            ring.read(place, turn, tiles);
            op.read(place, tiles);
            op.summarise(place, part);
            part[0] = reduce_warp(part[0], 32);
            if (lane == 0) desk(turn)[warp] = part[0];
            notify(HANDED_IN + turn % COURIERS);
        }
        if (turn + 1 >= LAG && turn + 1 - LAG < turns) op.anticipate(place_in(turn + 1 - LAG));
        if (turn >= LAG) {
            const unsigned earlier = turn - LAG;
            Place place = place_in(earlier);
            await(DELIVERED + earlier % COURIERS);
            Summary total[1] = {desk(earlier)[WORKERS]};
            waiting[0].finish(place, total);
            ring.read(place, earlier, tiles);
            waiting[0].reread(place, tiles);
            waiting[0].write(place);
            ring.request(place_in(earlier + STAGES), earlier);
        }
        UNROLL for (int i = 0; i + 1 < LAG; ++i) waiting[i] = waiting[i + 1];
        waiting[LAG - 1] = op;
    }
    op.conclude(place_in(0), team);
}
