// The kernels for the neon_bf16 path.
