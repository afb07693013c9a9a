"""Thresholds of the GPU schedule, and of the CUDA and OpenCL backends."""
