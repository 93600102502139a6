// The float types, and packs of them that move in one instruction. NVRTC comes with no headers.
#pragma once

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

using Index = long long;
struct Half { unsigned short bits; };
struct Bfloat { unsigned short bits; };

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class A> constexpr bool is_narrow = is_same<A, Half> || is_same<A, Bfloat>;

template <class A> INLINE A widen(A x) { return x; }
INLINE float widen(Bfloat x) { return __uint_as_float(unsigned(x.bits) << 16); }
INLINE float widen(Half x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

// Two floats, each rounded to nearest, in the halves of one word.
template <class To> INLINE unsigned round_pair(float low, float high) {
    unsigned word;
#if __CUDA_ARCH__ >= 800
    if constexpr (is_same<To, Half>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
#else
    auto round = [](float x) {
        unsigned short half;
        unsigned bits = __float_as_uint(x);
        if constexpr (is_same<To, Half>) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
        else half = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        return unsigned(half);
    };
    word = round(low) | round(high) << 16;
#endif
    return word;
}

// An odd last bit marks an inexact result, so that a second rounding sees no false tie.
INLINE float round_to_odd(double x) {
    float single = __double2float_rz(x);
    return __uint_as_float(__float_as_uint(single) | (single != x));
}

template <class To, class From> INLINE To convert(From x) {
    auto wide = widen(x);
    if constexpr (!is_narrow<To>) return To(wide);
    else if constexpr (is_same<decltype(wide), float>) return {(unsigned short)round_pair<To>(wide, 0)};
    else return convert<To>(round_to_odd(wide));
}

template <class A, int N, bool PAIRED = is_narrow<A> && (N > 1)>
struct alignas(sizeof(A) * N < 16 ? sizeof(A) * N : 16) Pack {
    static constexpr int SIZE = N;
    A items[N];

    INLINE auto operator[](int i) const { return widen(items[i]); }
    template <class From> static INLINE Pack of(const From (&values)[N]) {
        Pack pack;
        UNROLL for (int i = 0; i < N; ++i) pack.items[i] = convert<A>(values[i]);
        return pack;
    }
};

// Kept as words: otherwise the compiler spends a register and an instruction on each half.
template <class A, int N> struct alignas(2 * N) Pack<A, N, true> {
    static constexpr int SIZE = N;
    unsigned words[N / 2];

    INLINE float operator[](int i) const {
        unsigned word = words[i / 2];
        if constexpr (is_same<A, Bfloat>) return __uint_as_float(i % 2 ? word & 0xffff0000 : word << 16);
        else return widen(A{(unsigned short)(i % 2 ? word >> 16 : word)});
    }
    template <class From> static INLINE Pack of(const From (&values)[N]) {
        auto single = [](From x) { return is_same<From, float> ? float(x) : round_to_odd(x); };
        Pack pack;
        UNROLL for (int i = 0; i < N; i += 2)
            pack.words[i / 2] = round_pair<A>(single(values[i]), single(values[i + 1]));
        return pack;
    }
};

template <int N, class A> INLINE Pack<A, N> load(const A* from) {
    return *reinterpret_cast<const Pack<A, N>*>(from);
}

// In assembly, because the compiler sometimes splits a store into words, and makes a branch of `wanted`
// into which it then moves the loads, so that they wait for each other.
#if STREAMED  // see eviction.cuh
#define STORE "st.global.cs."
#else
#define STORE "st.global."
#endif
#define STORE_IF(operands) "{.reg .pred p; setp.ne.b32 p, %1, 0; @p " STORE operands ";}"

template <class A, int N> INLINE void store(A* to, Pack<A, N> pack, int wanted = true) {
    unsigned w[(sizeof pack + 3) / 4] = {};
    memcpy(w, &pack, sizeof pack);
    if constexpr (sizeof pack >= 16) {
        UNROLL for (int i = 0; i < sizeof pack / 4; i += 4)
            asm volatile(STORE_IF("v4.b32 [%0], {%2, %3, %4, %5}") ::"l"(reinterpret_cast<unsigned*>(to) + i),
                         "r"(wanted), "r"(w[i]), "r"(w[i + 1]), "r"(w[i + 2]), "r"(w[i + 3]));
    } else if constexpr (sizeof pack == 8) {
        asm volatile(STORE_IF("v2.b32 [%0], {%2, %3}") ::"l"(to), "r"(wanted), "r"(w[0]), "r"(w[1]));
    } else if constexpr (sizeof pack == 4) {
        asm volatile(STORE_IF("b32 [%0], %2") ::"l"(to), "r"(wanted), "r"(w[0]));
    } else {
        static_assert(sizeof pack == 2);
        asm volatile(STORE_IF("b16 [%0], %2") ::"l"(to), "r"(wanted), "h"((unsigned short)w[0]));
    }
}
