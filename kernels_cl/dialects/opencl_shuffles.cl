// Finds out whether a driver's shuffles join neighbouring work-items, as gpu/lanes.cl needs. OpenCL does not say how
// work-items are mapped to sub-groups.

$lanes

#define ADD(a, b) ((a) + (b))

KERNEL probe_shuffles(GLOBAL const real *values,  // (items,)
                      GLOBAL real *sums,          // (5, items): of each item's value and another's, 1, 2, 4... away
                      GLOBAL int *lanes)          // that shuffles reach, and whether they do so in every kernel
{
    SHARED real exchange[GROUP];
    real total;
#define SUM_PAIR(power) \
    total = values[ITEM]; \
    COMBINE_LANES(ADD, &total, 1, 1 << power, exchange) \
    sums[power * ITEMS + ITEM] = total
    SUM_PAIR(0);
    SUM_PAIR(1);
    SUM_PAIR(2);
    SUM_PAIR(3);
    SUM_PAIR(4);
    if (ITEM == 0) lanes[0] = SHUFFLE_LANES, lanes[1] = LANES_ARE_CONSTANT;
}
