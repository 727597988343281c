// The kernels for the avx512_bf16 path.
