{
    // Brings a product's weights onto the chip: an item's first quads to its registers, and the next to local memory.
    enum { $sizes };
    GLOBAL const Quad *const packed = $packed;
    Quad *const held = $held;
    LOCAL Quad *const kept = (LOCAL Quad *)$kept + LOCAL_ID;
    UNROLL for (int i = 0; i < IN_REGISTERS * ITEM_COLUMNS; ++i) held[i] = packed[i * GROUP];
    GLOBAL const Quad *const rest = packed + IN_REGISTERS * ITEM_COLUMNS * GROUP;
    for (int i = 0; i < IN_LOCAL * ITEM_COLUMNS; ++i) kept[i * GROUP] = rest[i * GROUP];
}
