// Sets a flag if two runs of 16-byte aligned memory differ in any bit. Settings: THREADS.
#include "numbers.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
differ(Index bytes, int* flag, const unsigned char* left, const unsigned char* right) {
    Index first = Index(blockIdx.x) * THREADS + threadIdx.x, whole = bytes / 16;
    unsigned bits = first < bytes % 16 ? left[16 * whole + first] ^ right[16 * whole + first] : 0;
    for (Index i = first; i < whole; i += Index(gridDim.x) * THREADS) {
        uint4 a = reinterpret_cast<const uint4*>(left)[i], b = reinterpret_cast<const uint4*>(right)[i];
        bits |= (a.x ^ b.x) | (a.y ^ b.y) | (a.z ^ b.z) | (a.w ^ b.w);
    }
    if (__syncthreads_or(bits != 0) && threadIdx.x == 0) *flag = 1;
}
