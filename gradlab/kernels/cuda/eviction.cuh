// What L2 should keep of a tensor that is far larger than it. Settings: STREAMED (the tensor is that large).
//
// With no hints, lines that were prefetched or will be read again give way to lines that nobody needs.
#pragma once
#include "numbers.cuh"

INLINE unsigned long long eviction_policy(bool is_last_use) {
    unsigned long long first, last;
    if (!STREAMED) {
        asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(first));
        return first;
    }
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(last));
    return is_last_use ? first : last;
}
