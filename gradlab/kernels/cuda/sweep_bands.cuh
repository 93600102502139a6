// For COLUMNS. A team of blocks takes one band of STRIP * VEC columns at a time, down all the rows. It
// summarises the band, exchanges the summaries and writes it. The last STAGES tiles of each block wait in its
// shared memory, and only those before them are read twice. All blocks must be running at once.
// Settings: STAGES.
#pragma once
#include "mail.cuh"
#include "tiles.cuh"

constexpr int WIDTH = SPAN;

// A thread's own ring of tiles, in which a tile is requested STAGES steps before it is read.
template <int N> struct Queue {
    Inputs<N> inputs;
    int stage = 0;

    INLINE void read(const Place& place, Tile (&tiles)[N]) const {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
        FOR_PACKS(j) UNROLL for (int k = 0; k < N; ++k)
            tiles[k][j] = place.has(j) ? load<VEC>(pack(k, j)) : Pack<T, VEC>{};
    }

    // Replaces the tile of this step, which must have been used.
    INLINE void request(const Place& place) const {
        FOR_PACKS(j) UNROLL for (int k = 0; k < N; ++k) if (place.has(j))
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                         ::"r"(unsigned(__cvta_generic_to_shared(pack(k, j)))),
                         "l"(inputs.tensors[k] + place.offset + j * place.step) : "memory");
    }

    INLINE void step() {
        asm volatile("cp.async.commit_group;" ::: "memory");
        stage = stage + 1 == STAGES ? 0 : stage + 1;
    }

private:
    INLINE const T* pack(int input, int j) const {
        extern __shared__ __align__(128) char staging[];
        int index = ((stage * N + input) * PACKS + j) * THREADS + threadIdx.x;
        return reinterpret_cast<T*>(staging) + index * VEC;
    }
};

// Turns each thread's summaries into its team's. `boxes` has a row of WIDTH for each block.
template <class Summary>
INLINE void exchange(Summary (&mine)[VEC], Box<Summary>* boxes, int block, int blocks) {
    __shared__ Wide buffer[THREADS * VEC][WORDS<Summary>];
    Summary* table = reinterpret_cast<Summary*>(buffer);  // in rows of WIDTH too
    const int row = threadIdx.x / STRIP, lane = threadIdx.x % STRIP;

    FOR_ITEMS(i) table[row * WIDTH + i * STRIP + lane] = mine[i];
    __syncthreads();
    if (threadIdx.x < WIDTH)
        boxes[block * WIDTH + threadIdx.x].post(join<THREADS / STRIP>(table + threadIdx.x, WIDTH));
    // Every block reads every box: a second round of mail would take longer.
    Summary some = receive<17>(boxes, threadIdx.x, THREADS, blocks * WIDTH);
    __syncthreads();
    table[threadIdx.x] = some;
    __syncthreads();
    FOR_ITEMS(i) mine[i] = join<THREADS / WIDTH>(table + i * STRIP + lane, WIDTH);
    __syncthreads();
}

template <class Kernel, int N>
INLINE void sweep(Kernel& op, Inputs<N> inputs, const Tiling& tiling, void* mail) {
    using Summary = typename Kernel::Summary;
    const int blocks = tiling.blocks, block = blockIdx.x % blocks, team = blockIdx.x / blocks;
    const int teams = gridDim.x / blocks;
    const int count = (int(tiling.tiles) - block + blocks - 1) / blocks;  // its tiles: STAGES at least
    auto boxes_of = [&](Index band) { return static_cast<Box<Summary>*>(mail) + band * blocks * WIDTH; };
    auto place_in = [&](Index band, int tile) {
        return locate(tiling, band, Index(block + tile * blocks) * THREADS + threadIdx.x);
    };
    // First the tiles that waited, and then the others from the last, which may still be in L2.
    auto written_at = [&](int step) { return step < STAGES ? count - STAGES + step : count - 1 - step; };

    // Every other team starts half a band late, so that some keep memory busy while the others exchange.
    if (team % 2 && tiling.sets > teams) {
        if (threadIdx.x == 0) receive<1>(boxes_of(team - 1) + block * WIDTH, 0, 1, 1);
        __syncthreads();
    }

    Queue<N> queue{inputs};
    ROLLED for (int tile = 0; tile < STAGES; ++tile) queue.request(place_in(team, tile)), queue.step();
    auto given_next = op.fetch(place_in(team, 0));

    ROLLED for (Index band = team; band < tiling.sets; band += teams) {
        const Index next = band + teams;
        Tile tiles[N];
        Summary total[VEC];
        op.given = given_next;
        ROLLED for (int tile = 0; tile < count; ++tile, queue.step()) {
            Place place = place_in(band, tile);
            Summary part[VEC];
            queue.read(place, tiles);
            op.read(place, tiles);
            op.summarise(place, part);
            FOR_ITEMS(i) total[i] = merge(total[i], part[i]);
            if (tile + STAGES < count) queue.request(place_in(band, tile + STAGES));
        }

        op.anticipate(place_in(band, written_at(0)));
        exchange(total, boxes_of(band), block, blocks);
        given_next = op.fetch(place_in(next, 0));
        op.finish(place_in(band, 0), total);

        ROLLED for (int step = 0; step < count; ++step, queue.step()) {
            Place place = place_in(band, written_at(step));
            queue.read(place, tiles);
            if (step + 1 < count) op.anticipate(place_in(band, written_at(step + 1)));
            op.read(place, tiles);
            op.write(place);
            const int later = step + STAGES;
            if (later < count || next < tiling.sets)
                queue.request(later < count ? place_in(band, written_at(later))
                                            : place_in(next, later - count));
        }
    }
}
