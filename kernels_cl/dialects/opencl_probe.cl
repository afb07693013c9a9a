// Finds out what a driver can do. It stands alone, since math/common.cl is built from its findings.

KERNEL probe(GLOBAL const real *xs, GLOBAL const real *ys, const int count, const int iterations,
             GLOBAL real *results)  // (functions, count), then the number of iterations that a loop really made
{
    const int i = ITEM;
    const real x = xs[i], y = ys[i];
    $functions

    if (i == 0) {
        // The compiler cannot count this loop's iterations without running it.
        unsigned int state = 1;
        int made = 0;
        for (; made < iterations && state != 0; ++made) state = state * 69069u + 2u;
        results[FUNCTIONS * count] = made;
    }
}
