// One namespace for each formula of activations.py. The last argument is the activation's parameter.
#pragma once
#include "math.cuh"

namespace activations {

struct Curve { Wide value, slope; };

// For 16 bits the slope is rough to the right of 0, where it is small beside the value.
INLINE Curve logistic(Wide x) {
    if constexpr (is_narrow<T>) {
        Wide value = reciprocal(power_of_two(fmaf(x, -LOG2_E, -LIFT)) + UNLIFT) * UNLIFT;
        return {value, fmaf(-value, value, value)};
    }
    Wide decay = exponential(-fabs(x)), upper = reciprocal(1 + decay), lower = decay * upper;
    return {x < 0 ? lower : upper, lower * upper};
}

// The normal distribution. In float32 its tail is exp(-x²/2) times a minimax polynomial in
// 1 / (1 + 0.35|x|), to a relative error of 6e-8 for as long as the tail is above zero.
INLINE Curve normal(Wide x) {
    Wide bell = exponential(Wide(-0.5) * x * x), density = bell * Wide(0.3989422804014327);
    if constexpr (IS_DOUBLE) return {Wide(normcdf(double(x))), density};
    constexpr float TERMS[] = {-0.029163871f, 0.14406057f, -0.25590143f, 0.15939249f, -0.023263589f,
                               0.10557471f,   0.11981551f, 0.13986434f,  0.13962126f};
    float t = reciprocal(1 + 0.35f * fminf(fabsf(x), 20)), series = TERMS[0];
    UNROLL for (int i = 1; i < 9; ++i) series = fmaf(series, t, TERMS[i]);
    float tail = series * t * bell;
    return {x < 0 ? tail : 1 - tail, density};
}

namespace identity {
INLINE Wide forward(Wide x, Wide) { return x; }
INLINE Wide backward(Wide, Wide dy, Wide) { return dy; }
}

namespace relu {
INLINE Wide forward(Wide x, Wide) { return x <= 0 ? 0 : x; }
INLINE Wide backward(Wide x, Wide dy, Wide) { return x <= 0 ? 0 : dy; }
}

namespace leaky_relu {
INLINE Wide forward(Wide x, Wide slope) { return x > 0 ? x : x * slope; }
INLINE Wide backward(Wide x, Wide dy, Wide slope) { return x > 0 ? dy : dy * slope; }
}

namespace elu {
INLINE Wide forward(Wide x, Wide alpha) { return x > 0 ? x : alpha * expm1(x); }
INLINE Wide backward(Wide x, Wide dy, Wide alpha) { return x > 0 ? dy : dy * (alpha * exponential(x)); }
}

namespace gelu {
INLINE Wide forward(Wide x, Wide) { return x * normal(x).value; }
INLINE Wide backward(Wide x, Wide dy, Wide) {
    Curve gate = normal(x);
    return dy * (gate.value + x * gate.slope);
}
}

namespace gelu_tanh {
constexpr Wide LINEAR = 1.5957691216057308, CUBIC = 0.044715 * 1.5957691216057308;
INLINE Wide forward(Wide x, Wide) { return x * logistic(x * (LINEAR + CUBIC * (x * x))).value; }
INLINE Wide backward(Wide x, Wide dy, Wide) {
    Wide square = fmin(x * x, Wide(900));  // flat beyond, where it could overflow
    Curve gate = logistic(x * (LINEAR + CUBIC * square));
    return dy * (gate.value + x * gate.slope * (LINEAR + 3 * CUBIC * square));
}
}

namespace silu {
INLINE Wide forward(Wide x, Wide) { return x * logistic(x).value; }
INLINE Wide backward(Wide x, Wide dy, Wide) {
    Curve gate = logistic(x);
    return dy * (gate.value + x * gate.slope);
}
}

// tanh(softplus(x)) = n / (n + 2), where n = e (e + 2) and e = exp(x). From 21 on it is 1, in float64 too.
namespace mish {
INLINE Wide forward(Wide x, Wide) {
    Wide e = exponential(fmin(x, Wide(21))), n = e * (e + 2);
    return x * (n * reciprocal(n + 2));
}
INLINE Wide backward(Wide x, Wide dy, Wide) {
    x = x > 21 ? 21 : x;
    Wide e = exponential(x), n = e * (e + 2), share = reciprocal(n + 2);
    return dy * ((n + 4 * x * share * (n - e)) * share);
}
}

namespace softplus {
INLINE Wide forward(Wide x, Wide beta) {
    return fmax(x, Wide(0)) + log1p(exponential(-beta * fabs(x))) * (1 / beta);
}
INLINE Wide backward(Wide x, Wide dy, Wide beta) { return dy * logistic(beta * x).value; }
}

namespace sigmoid {
INLINE Wide forward(Wide x, Wide) { return logistic(x).value; }
INLINE Wide backward(Wide x, Wide dy, Wide) { return dy * logistic(-fabs(x)).slope; }
}

namespace tanh {
INLINE Wide forward(Wide x, Wide) { return ::tanh(x); }
INLINE Wide backward(Wide x, Wide dy, Wide) { return dy * (4 * logistic(-2 * fabs(x)).slope); }
}

}  // namespace activations
