// A pointwise program over arrays of one shape and any strides.
// A task is `span` neighbouring elements of the innermost axis, which has `size`.

KERNEL map(TASK_PARAMETERS, const int span, const int size, $parameters)
{
    const int spans = CEIL_DIV(size, span);
    FOR_EACH_TASK(task) {
        const int begin = task % spans * span, count = MIN(span, size - begin);
        int outer = task / spans;
        $locate
        for (int i = 0; i < count; i += LANES) {
            const int n = MIN(LANES, count - i);
            $body
        }
    }
}
