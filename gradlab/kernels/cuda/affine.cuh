// A norm's weight and bias, as one thread sees them. Settings: their type PARAMETER, WEIGHT, BIAS.
#pragma once
#include "activations.cuh"
#include "sweep.cuh"

using activations::ACTIVATION::backward;
using activations::ACTIVATION::forward;

struct Affine {
    static constexpr int HELD = LAYOUT == ROWS || LAYOUT == COLUMNS ? VEC : 1;
    const PARAMETER *weights, *biases;
    Pack<PARAMETER, HELD> held_weight, held_bias;

    // Along a row every pack has its own; elsewhere one load serves the whole tile.
    INLINE void begin_tile(const Place& place) {
        if (LAYOUT != ROWS) fetch(place.packs ? place.parameter : 0);
    }
    INLINE void begin_pack(const Place& place, int j) {
        if (LAYOUT == ROWS) fetch(place.parameter + j * place.step);
    }

    INLINE Wide weight(int i) const { return WEIGHT ? held_weight[i % HELD] : 1; }

    // Backward must find the very same bits, or it would put an element on the other side of a kink.
    INLINE Wide operator()(Wide unit, int i) const {
        return BIAS ? fma(unit, weight(i), Wide(held_bias[i % HELD])) : unit * weight(i);
    }

    INLINE void fetch(Index index) {
        if (WEIGHT) held_weight = load<HELD>(weights + index);
        if (BIAS) held_bias = load<HELD>(biases + index);
    }
};
