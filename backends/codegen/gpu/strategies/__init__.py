"""The strategies that can run any time loop on a GPU. resident/ has one more, for matrix states alone.

    block_persistent  one block carries a few rows through all the steps, with all the weights
    grid_persistent   the weights are spread over many blocks, which wait for each other at a grid barrier
    tensor_cores      the same, with its matmuls on tensor cores
    per_step          the weights are read at every step, and the end of a launch serves as the barrier

They share:

    strategy          the interface, and the cost model
    tiling            how a block splits a matmul
    nests             the stages with axes, whose loops are in nest_passes and solver_pass
    emitter           the C
    partitioned       how blocks split the units, for all but the first; phases says where their barriers go
    caches            what the first keeps in shared memory; caching_emitter has its C
"""
