// A norm's weight and bias, as one thread sees them. Settings: their type PARAMETER, WEIGHT, BIAS.
#pragma once
#include "activations.cuh"
#include "sweep.cuh"

using activations::ACTIVATION::backward;
using activations::ACTIVATION::forward;

struct Affine {
    static constexpr int HELD = LAYOUT == ROWS || LAYOUT == COLUMNS ? VEC : 1;
#if FOLDED || RAGGED
    Pack<Wide, HELD> weights, biases;
#else
    Pack<PARAMETER, HELD> weights, biases;
#endif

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
        if constexpr (FOLDED) return one_by_one([&](int i) { return place.set_of(i); });
        return LAYOUT == ROWS ? Affine{} : at(place.rest ? place.parameter : 0);
    }

    INLINE Affine of_pack(const Place& place, int j, const Affine& of_tile) const {
        const Index first = place.parameter + j * place.step;
        if constexpr (LAYOUT == ROWS && RAGGED)
            return one_by_one([&](int i) { return first + i; }, [&](int i) { return place.has(j, i); });
        return LAYOUT != ROWS ? of_tile : place.has(j) ? at(first) : Affine{};
    }

    INLINE Affine at(Index index) const {
#if FOLDED || RAGGED
        return one_by_one([&](int i) { return index + i; });
#else
        Affine affine = {};
        if (WEIGHT) affine.weights = load<Affine::HELD>(weights + index);
        if (BIAS) affine.biases = load<Affine::HELD>(biases + index);
        return affine;
#endif
    }

    template <class Where, class... If> INLINE Affine one_by_one(Where index, If... wanted) const {
        Affine affine = {};
        UNROLL for (int i = 0; i < Affine::HELD; ++i) {
            if (WEIGHT && (wanted(i) && ...)) affine.weights.items[i] = widen(weights[index(i)]);
            if (BIAS && (wanted(i) && ...)) affine.biases.items[i] = widen(biases[index(i)]);
        }
        return affine;
    }
};
