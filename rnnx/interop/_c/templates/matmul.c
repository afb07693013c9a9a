/* A matrix is packed in panels of PANEL columns, the last of which may be narrower. Each panel is row-major, and the
 * last is followed by enough zeros that its rows can be read in whole vectors. */
#define PANEL ${panel}
#define TILE (8 * LANES < PANEL ? 8 * LANES : PANEL) /* the columns whose sums are in registers together */
#define SUMS 12

/* Of `columns` columns in a panel that is `width` wide. A multiply-add takes several cycles, so where a tile has few
 * vectors, its rows are dealt out to several chains of sums. */
INLINE void multiply_tile(float *y, const float *x, const void *w, int type, int depth, int width, int columns)
{
    const int vectors = (columns + LANES - 1) / LANES;
    const int room = vectors > 3 ? SUMS / vectors : 4, chains = depth < 2 * room ? 1 : room;
    V sums[SUMS];
    const int dealt = depth / chains * chains;
    UNROLL for (int s = 0; s < SUMS; ++s) sums[s] = K(0);
    for (int k = 0; k < dealt; k += chains) {
        UNROLL for (int s = 0; s < SUMS; ++s) {
            const int row = k + s / vectors;
            if (s < chains * vectors) sums[s] += x[row] * load(moved(w, type, row * width + s % vectors * LANES), type, 1, LANES);
        }
    }
    for (int k = dealt; k < depth; ++k) {
        UNROLL for (int s = 0; s < SUMS; ++s) {
            if (s < vectors) sums[s] += x[k] * load(moved(w, type, k * width + s * LANES), type, 1, LANES);
        }
    }
    UNROLL for (int s = 0; s < SUMS; ++s) if (s >= vectors && s < chains * vectors) sums[s % vectors] += sums[s];
    UNROLL for (int s = 0; s < SUMS; ++s) if (s < vectors) store(sums[s], y + s * LANES, FLOAT32, 1, LANES);
}

INLINE void multiply_panel(float *y, const float *x, const void *w, int type, int depth, int width)
{
    const int whole = width / TILE * TILE;
    for (int j = 0; j < whole; j += TILE) multiply_tile(y + j, x, moved(w, type, j), type, depth, width, TILE);
    if (width > whole) multiply_tile(y + whole, x, moved(w, type, whole), type, depth, width, width - whole);
}

/* y = x @ w. Every other step takes the panels backwards, and so starts with those that are still in the cache. */
INLINE void matmul(float *y, const float *x, const void *w, int type, int depth, int columns, int backwards)
{
    const int whole = columns / PANEL * PANEL;
    for (int done = 0; done < whole; done += PANEL) {
        const int j = backwards && whole > PANEL ? whole - PANEL - done : done;
        multiply_panel(y + j, x, moved(w, type, j * depth), type, depth, PANEL);
    }
    if (columns > whole) multiply_panel(y + whole, x, moved(w, type, whole * depth), type, depth, columns - whole);
}
