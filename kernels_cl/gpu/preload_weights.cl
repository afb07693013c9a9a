{
    // Loads a matmul's weights before the time loop: a thread's first quads to registers, the next to shared memory.
    enum { $sizes };
    GLOBAL const Quad *const packed = $packed;
    Quad *const in_registers = $in_registers;
    LOCAL Quad *const in_shared = (LOCAL Quad *)$in_shared + LOCAL_ID;
    UNROLL for (int i = 0; i < REGISTER_QUADS * THREAD_COLUMNS; ++i) in_registers[i] = packed[i * GROUP];
    GLOBAL const Quad *const rest = packed + REGISTER_QUADS * THREAD_COLUMNS * GROUP;
    for (int i = 0; i < SHARED_QUADS * THREAD_COLUMNS; ++i) in_shared[i * GROUP] = rest[i * GROUP];
}
