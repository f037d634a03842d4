"""Triton kernels for decoding. With TRITON_INTERPRET=1 they also run on a CPU, slowly."""
