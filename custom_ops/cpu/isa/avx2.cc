// The kernels for the avx2 path.
