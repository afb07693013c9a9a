"""The strategies for a time loop over vectors on a GPU.

    block_persistent  one block carries a few rows through all the steps, with all the weights
    grid_persistent   the weights are spread over many blocks, which wait for each other at a grid barrier
    tensor_cores      the same, with its matmuls on tensor cores
    per_step          the weights are read at every step, and the end of a launch serves as the barrier

They share `strategy` (the interface, and the cost model), `partitioned` (for all but the first), `tiling` (how a block
splits a matmul), `phases` (where barriers go) and `emitter` (the C).
"""
