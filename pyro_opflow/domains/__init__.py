"""Where functions live: grids, interpolation, kernels and the coarse-to-fine order."""
