{
    // A member's part of a stage. An item has one row and unit, whose inputs arrive while the products run.
    enum { $sizes };
    const int r = LOCAL_ID / OWN, own_unit = LOCAL_ID % OWN, mine = r < rows && member * OWN + own_unit < UNITS;
    const int row = first_row + MIN(r, rows - 1), unit = MIN(member * OWN + own_unit, UNITS - 1);
    real in[LOADS + 1];
    UNROLL for (int i = 0; i < LOADS; ++i) in[i] = 0;  // left unset, it would hold registers in all stages
    if (mine) {
        $loads
    }
    $products
    if (mine) {
        $tail
    }
    $folds
}
