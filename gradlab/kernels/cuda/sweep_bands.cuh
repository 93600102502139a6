// For COLUMNS. A team of blocks takes one band of STRIP * VEC columns at a time, down all the rows. It
// summarises the band, exchanges the summaries and writes it. The last STAGES tiles of each block wait in its
// shared memory, and only those before them are read twice. All blocks must be running at once.
// Settings: STAGES, STREAMED.
#pragma once
#include "mail.cuh"
#include "queue.cuh"

constexpr int WIDTH = SPAN;
constexpr int BOXES_AT_ONCE = 17;  // half of a thread's share when 66 blocks exchange 128 columns
constexpr int PREFETCHED = 2;      // tiles of the next band, so that memory has work during an exchange

// Turns each thread's summaries into its team's. `boxes` has a row of WIDTH for each block.
// It also waits for `baton`, if there is one.
template <class Summary>
INLINE void exchange(Summary (&mine)[VEC], Box<Summary>* boxes, int block, int blocks, const Box<Summary>* baton) {
    constexpr int WARPS = THREADS / 32;
    __shared__ Wide buffer[WIDTH > 32 ? WARPS * WIDTH : THREADS][WORDS<Summary>];
    Summary* table = reinterpret_cast<Summary*>(buffer);  // in rows of WIDTH too
    const int warp = threadIdx.x / 32, lane = threadIdx.x % STRIP;

    FOR_ITEMS(i) {
        UNROLL for (int distance = STRIP; distance < 32; distance *= 2)
            mine[i] = merge(mine[i], shuffle(mine[i], distance));
        if (threadIdx.x % 32 < STRIP) table[warp * WIDTH + i * STRIP + lane] = mine[i];
    }
    __syncthreads();
    if (threadIdx.x < WIDTH) boxes[block * WIDTH + threadIdx.x].post(join<WARPS>(table + threadIdx.x, WIDTH));
    if (baton && threadIdx.x == THREADS - 1) receive<1>(baton, 0, 1, 1);
    // Every block reads every box: a second round of mail would take longer.
    Summary some = receive<BOXES_AT_ONCE>(boxes, threadIdx.x, THREADS, blocks * WIDTH);
    __syncthreads();
    table[threadIdx.x] = some;
    __syncthreads();
    if (threadIdx.x < WIDTH) table[threadIdx.x] = join<THREADS / WIDTH>(table + threadIdx.x, WIDTH);
    __syncthreads();
    FOR_ITEMS(i) mine[i] = table[i * STRIP + lane];
    __syncthreads();
}

template <class Kernel, int N>
INLINE void sweep(Kernel& op, Inputs<N> inputs, const Tiling& tiling, void* mail) {
    using Summary = typename Kernel::Summary;
    const int blocks = tiling.blocks, block = blockIdx.x % blocks, team = blockIdx.x / blocks;
    const int teams = gridDim.x / blocks;
    const int count = (int(tiling.tiles) - block + blocks - 1) / blocks;  // its tiles: STAGES at least
    auto boxes_of = [&](Index band) { return static_cast<Box<Summary>*>(mail) + band * blocks * (WIDTH + 1); };
    auto place_in = [&](Index band, int tile) {
        return locate(tiling, band, Index(block + tile * blocks) * THREADS + threadIdx.x);
    };
    // First the tiles that waited, and then the others from the last, which may still be in L2.
    auto written_at = [&](int step) { return step < STAGES ? count - STAGES + step : count - 1 - step; };

    // Teams work in pairs, so that one keeps memory busy while the other exchanges. The second starts late.
    // Left alone they would soon fall into step, so each waits to write until the other has reached `handover`.
    const int handover = N == 1 ? 0 : count / 2;
    const bool is_paired = tiling.sets > teams && (team ^ 1) < teams;
    auto baton_of = [&](Index band) { return boxes_of(band) + blocks * WIDTH + block; };
    if (is_paired && team % 2) {
        if (threadIdx.x == 0) receive<1>(boxes_of(team - 1) + block * WIDTH, 0, 1, 1);
        __syncthreads();
    }

    Queue<N> queue(inputs);
    auto request = [&](Index band, int tile) { queue.request(place_in(band, tile), tile + STAGES >= count); };
    ROLLED for (int tile = 0; tile < STAGES; ++tile) request(team, tile), queue.step();
    auto given_next = op.fetch(place_in(team, 0));

    ROLLED for (Index band = team; band < tiling.sets; band += teams) {
        const Index next = band + teams, partners = team % 2 ? band - 1 : band + 1 - teams;
        Tile tiles[N];
        Summary total[VEC];
        op.given = given_next;
        ROLLED for (int tile = 0; tile < count; ++tile, queue.step()) {
            Place place = place_in(band, tile);
            queue.read(place, tiles);
            op.read(place, tiles);
            op.summarise(place, total);
            if (tile + STAGES < count) request(band, tile + STAGES);
        }

        op.anticipate(place_in(band, written_at(0)));
        if (STREAMED && next < tiling.sets)
            ROLLED for (int tile = 0; tile < min(PREFETCHED, count); ++tile) queue.prefetch(place_in(next, tile));
        exchange(total, boxes_of(band), block, blocks, is_paired && partners >= 0 ? baton_of(partners) : nullptr);
        given_next = op.fetch(place_in(next, 0));
        op.finish(place_in(band, 0), total);

        ROLLED for (int step = 0; step < count; ++step, queue.step()) {
            Place place = place_in(band, written_at(step));
            queue.read(place, tiles);
            if (step + 1 < count) op.anticipate(place_in(band, written_at(step + 1)));
            op.read(place, tiles);
            op.write(place);
            const int later = step + STAGES;
            if (later < count) queue.request(place_in(band, written_at(later)), true);
            else if (next < tiling.sets) request(next, later - count);
            if (threadIdx.x == 0 && step == handover) baton_of(band)->post({});
        }
    }
}
