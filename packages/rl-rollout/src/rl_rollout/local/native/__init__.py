"""Kernels in C++ for decoding on a CPU, where torch spends more on small operations than on their arithmetic."""
