// The kernels for the neon path.
