"""Where functions live: grids and sets of points, interpolation, kernels and orders."""
