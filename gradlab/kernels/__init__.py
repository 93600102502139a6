"""Array functions for both devices: CUDA kernels, each beside its NumPy twin. Arrays in, arrays out."""
