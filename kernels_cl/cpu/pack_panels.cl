// Packs the whole right operand of a contraction, which does not depend on the batch. A task is one panel.

KERNEL cpu_pack_panels(TASK_PARAMETERS, GLOBAL const int *table, GLOBAL const real *right, const int offset,
                       GLOBAL real *packed)  // (groups, panels, inner, PANEL)
{
    const int columns = table[SIZES + COLUMNS], inner = table[SIZES + INNER], panels = CEIL_DIV(columns, PANEL);
    FOR_EACH_TASK(task) {
        const int column = task % panels * PANEL;
        for (int k = 0; k < inner; k += PACK_DEPTH) {
            pack_panel(right + offset + offset_of(table, GROUPS, RIGHT, task / panels),
                       OFFSETS_OF(COLUMNS, RIGHT) + column, MIN(PANEL, columns - column),
                       OFFSETS_OF(INNER, RIGHT) + k, MIN(PACK_DEPTH, inner - k), packed + (task * inner + k) * PANEL);
        }
    }
}
