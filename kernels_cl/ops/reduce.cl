// One pass of a reduction by COMBINE: (outer, size, inner) -> (outer, parts, inner).
// The host repeats it until one part is left, which bounds a work-item's loop and keeps long sums accurate.

KERNEL reduce(TASK_PARAMETERS,
              GLOBAL const real *x, const index_t offset,
              GLOBAL real *y,
              const index_t size, const int inner, const int parts,
              const int span)  // elements to a part
{
    const int vectors = CEIL_DIV(inner, LANES);
    FOR_EACH_TASK(task) {
        const int column = task % vectors * LANES, part = task / vectors % parts, outer = task / vectors / parts;
#if GROUP == 1
        const index_t first = (index_t)part * span, stride = 1, count = MIN(span, size - first);
#else
        // Interleaved parts, so that neighbouring work-items read neighbouring elements.
        const index_t first = part, stride = parts, count = CEIL_DIV(size - first, parts);
#endif
        GLOBAL const real *p = x + offset + (outer * size + first) * inner + column;
        GLOBAL real *out = y + (outer * parts + part) * inner + column;

        if (LANES > 1 && inner == 1) {
            const V start = K(START(*p));
            V total = start;
            for (int i = 0; i < count; i += LANES) {
                const int n = MIN(LANES, count - i);
                total = COMBINE(total, keep_lanes(load(p + i, n), n, start));
            }
            FOLD_LANES(total, COMBINE);
            *out = first_lane(total);
        } else {
            const int n = MIN(LANES, inner - column);
            V total = load(p, n);
            for (int i = 1; i < count; ++i) total = COMBINE(total, load(p + i * stride * inner, n));
            store(total, out, n);
        }
    }
}
