"""What numba kernels are built from: their decorators, machine instructions and random numbers."""
