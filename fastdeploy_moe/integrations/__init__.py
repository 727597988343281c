"""Runs the MoE layers of other libraries on these kernels."""
