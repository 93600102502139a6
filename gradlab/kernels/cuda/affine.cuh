// A norm's weight and bias, as one thread sees them. Settings: their type PARAMETER, WEIGHT, BIAS.
#pragma once
#include "activations.cuh"
#include "sweep.cuh"

using activations::ACTIVATION::backward;
using activations::ACTIVATION::forward;

struct Affine {
    static constexpr int HELD = LAYOUT == ROWS || LAYOUT == COLUMNS ? VEC : 1;
    Pack<PARAMETER, HELD> weights, biases;

    INLINE Wide weight(int i) const { return WEIGHT ? weights[i % HELD] : 1; }

    // Backward must find the very same bits, or it would put an element on the other side of a kink.
    INLINE Wide operator()(Wide centred, Wide scale, int i) const {
        Wide left = LAYOUT == ROWS ? centred * scale : centred,
             right = LAYOUT == ROWS ? weight(i) : scale * weight(i);
        return BIAS ? fma(left, right, Wide(biases[i % HELD])) : left * right;
    }
};

// Along a row every pack has its own; elsewhere one load serves the whole tile.
struct Parameters {
    const PARAMETER *weights, *biases;

    INLINE Affine of_tile(const Place& place) const {
        return LAYOUT == ROWS ? Affine{} : at(place.rest ? place.parameter : 0);
    }

    INLINE Affine of_pack(const Place& place, int j, const Affine& of_tile) const {
        return LAYOUT != ROWS ? of_tile : place.has(j) ? at(place.parameter + j * place.step) : Affine{};
    }

    INLINE Affine at(Index index) const {
        Affine affine = {};
        if (WEIGHT) affine.weights = load<Affine::HELD>(weights + index);
        if (BIAS) affine.biases = load<Affine::HELD>(biases + index);
        return affine;
    }
};
