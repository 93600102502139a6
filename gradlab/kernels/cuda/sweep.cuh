// sweep(op, inputs, tiling, mail) runs an Op over all sets, in the way that the setting METHOD names.
#pragma once
#define IN_REGISTERS 0
#define CLUSTER 1
#define RELAY 2
#define BANDS 3
#define TWO_PASSES 4

#if METHOD == IN_REGISTERS
#include "sweep_in_registers.cuh"
#elif METHOD == CLUSTER
#include "sweep_cluster.cuh"
#elif METHOD == RELAY
#include "sweep_relay.cuh"
#elif METHOD == BANDS
#include "sweep_bands.cuh"
#else
#include "sweep_two_passes.cuh"
#endif

#if METHOD == CLUSTER
#define CLUSTER_DIMS __cluster_dims__(CLUSTER_BLOCKS, 1, 1)
#else
#define CLUSTER_DIMS
#endif
#define KERNEL extern "C" __global__ void CLUSTER_DIMS __launch_bounds__(THREADS + 32 * COURIERS, BLOCKS_PER_PROCESSOR)
