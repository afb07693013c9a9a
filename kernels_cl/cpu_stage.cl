{
    // One stage of cpu_loop.cl: its products, then its pointwise tail.
    const int units = $units, vectors = CEIL_DIV(units, LANES);
    $products
    for (int row = first_row; row < end_row; ++row) {
        $locate
        int unit = 0;
        for (; unit + LANES <= units; unit += LANES) {
            const int n = LANES;
            $tail
        }
        if (unit < units) {
            const int n = units - unit;
            $tail
        }
        $finish
    }
}
