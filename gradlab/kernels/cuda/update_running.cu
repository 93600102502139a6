// One thread for each channel. Settings: the types RUNNING and MEASURED.
#include "numbers.cuh"

extern "C" __global__ void update_running(RUNNING* running_mean, RUNNING* running_var, const MEASURED* means,
                                          const MEASURED* variances, Index samples, Index channels,
                                          double momentum, double unbias) {
    Index channel = Index(blockIdx.x) * blockDim.x + threadIdx.x;
    if (channel >= channels) return;
    auto update = [&](RUNNING* running, const MEASURED* measured, double factor) {
        double sum = 0;
        for (Index n = 0; n < samples; ++n) sum += measured[n * channels + channel];
        running[channel] =
            convert<RUNNING>((1 - momentum) * widen(running[channel]) + factor * sum / samples);
    };
    update(running_mean, means, momentum);
    update(running_var, variances, momentum * unbias);
}
