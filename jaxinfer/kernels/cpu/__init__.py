"""The tuned CPU path: C++ kernels, compiled on first use for the local CPU."""
