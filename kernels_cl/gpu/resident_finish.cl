// What a launch of resident.cl left to do: it combines the warps' parts of reductions, in a fixed order, and computes
// what depends on them. A task is one of the WIDTH elements that a row writes in a step.

// The register, the lane and the warp that held index i<n> of axis n.
#define LOCATE(n, run, lanes, parts) \
    const int r##n = i##n / (run * lanes * parts) * run + i##n % run; \
    const int lane##n = i##n / run % lanes, part##n = i##n / (run * lanes) % parts

#define COMBINE_PARTS(COMBINE, total, first, parts, size) \
    for (int part = 1; part < (parts); ++part) total = COMBINE(total, exported[(first) + part * (size)])

KERNEL gpu_resident_finish(TASK_PARAMETERS,
                           const int first_step, const int first_new,  // the launch's first row in each kind of slot
                           GLOBAL const real *exports,                 // (positions, EXPORT_WIDTH)
                           $parameters)
{
    FOR_EACH_TASK(task) {
        const int position = task / WIDTH, element = task % WIDTH;
        GLOBAL const real *const exported = exports + position * EXPORT_WIDTH;
        $writes
    }
}
