"""The schedule for GPUs, on CUDA and on OpenCL. Its kernels are in kernels_cl/gpu/.

It uses CUDA's words. A block is OpenCL's work-group, a thread its work-item, and shared memory its local memory.
`Limits` and the kernels' macros, which the CPU shares, have OpenCL's. A core is a multiprocessor or a compute unit.
"""
