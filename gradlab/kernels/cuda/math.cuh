// Arithmetic for a kernel on tensors of type T. Results bound for 16 bits may be a few float32 units off.
#pragma once
#include "numbers.cuh"

using Wide = decltype(widen(T{}));
constexpr bool IS_DOUBLE = is_same<T, double>;

// The hardware's 2^x flushes subnormals. Lifted by 2^32, every result that a 16-bit type can hold is normal.
constexpr float LOG2_E = 1.44269504f, LIFT = 32, UNLIFT = 0x1p-32f;

INLINE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// For x up to 66.
INLINE Wide exponential(Wide x) {
    if constexpr (is_narrow<T>) return power_of_two(fmaf(x, LOG2_E, LIFT)) * UNLIFT;
    else return exp(x);
}

// For a normal, finite x. It skips the checks that make a division slow.
INLINE Wide reciprocal(Wide x) {
    if constexpr (IS_DOUBLE) return 1 / x;
    float guess;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(float(x)));
    return is_narrow<T> ? guess : fmaf(guess, fmaf(-x, guess, 1), guess);
}

INLINE Wide inverse_root(Wide x) { return IS_DOUBLE ? 1 / sqrt(x) : rsqrtf(x); }
