"""The device code, in OpenCL C 1.1. A `$name` in a file is filled in by `rnnx.backends.codegen`.

dialects/  the macros that make one source OpenCL C, CUDA C or plain C, and what precedes every kernel
math/      the pointwise functions
ops/       operations that are the same on every device
cpu/       matmuls and time loops under the CPU schedule
gpu/       matmuls and time loops under the GPU schedule
"""
