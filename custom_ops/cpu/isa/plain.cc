// The kernels for the plain path.
