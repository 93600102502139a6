// sweep(op, inputs, tiling, mail) runs an Op over all sets, in the way that the setting METHOD names.
#pragma once
#define IN_REGISTERS 0
#define RELAY 1
#define BANDS 2
#define TWO_PASSES 3

#if METHOD == IN_REGISTERS
#include "sweep_in_registers.cuh"
#elif METHOD == RELAY
#include "sweep_relay.cuh"
#elif METHOD == BANDS
#include "sweep_bands.cuh"
#else
#include "sweep_two_passes.cuh"
#endif

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS + 32 * COURIERS, BLOCKS_PER_PROCESSOR)
