// Flags each pair of 16-byte aligned runs of memory that differ in any bit. Settings: THREADS.
#include "numbers.cuh"

struct Pair { const unsigned char *left, *right; Index bytes, differs; };

// Each pair has `team` blocks.
extern "C" __global__ void __launch_bounds__(THREADS) differ(Pair* pairs, int team) {
    __shared__ Pair pair;  // the table is in the host's memory, so a block reads it only once
    if (threadIdx.x == 0) pair = pairs[blockIdx.x / team];
    __syncthreads();
    auto [left, right, bytes, _] = pair;
    Index first = Index(blockIdx.x % team) * THREADS + threadIdx.x, whole = bytes / 16;
    unsigned bits = first < bytes % 16 ? left[16 * whole + first] ^ right[16 * whole + first] : 0;
    for (Index i = first; i < whole; i += Index(team) * THREADS) {
        uint4 a = reinterpret_cast<const uint4*>(left)[i], b = reinterpret_cast<const uint4*>(right)[i];
        bits |= (a.x ^ b.x) | (a.y ^ b.y) | (a.z ^ b.z) | (a.w ^ b.w);
    }
    if (__syncthreads_or(bits != 0) && threadIdx.x == 0) pairs[blockIdx.x / team].differs = 1;
}
