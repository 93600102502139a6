// Arithmetic for a kernel on tensors of type T. Results bound for 16 bits may be a few float32 units off.
#pragma once
#include "numbers.cuh"

using Wide = decltype(widen(T{}));
constexpr bool IS_DOUBLE = is_same<T, double>;

INLINE Wide exponential(Wide x) {
    if constexpr (is_narrow<T>) return exp2f(x * 1.44269504f);
    else return exp(x);
}

// For a normal, finite x. It skips the checks that make a division slow.
INLINE Wide reciprocal(Wide x) {
    if constexpr (IS_DOUBLE) return 1 / x;
    float guess;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(float(x)));
    return is_narrow<T> ? guess : fmaf(guess, fmaf(-x, guess, 1), guess);
}

INLINE Wide inverse_root(Wide x) {
    if constexpr (is_narrow<T>) return rsqrtf(x);
    else return 1 / sqrt(x);
}
