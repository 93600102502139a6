// Settings: T, ACTIVATION, BACKWARD.
#include "activations.cuh"
#include "elementwise.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
activate(Index size, T* out, const T* x, const T* dy, Wide parameter) {
    using namespace activations::ACTIVATION;
    if constexpr (BACKWARD)
        elementwise<true>(size, [=](Wide x, Wide dy) { return backward(x, dy, parameter); }, out, x, dy);
    else elementwise(size, [=](Wide x) { return forward(x, parameter); }, out, x);
}
