// A pointwise program over arrays of one shape and any strides.
// A task is `span` neighbouring elements of the innermost axis, which has `size`.

KERNEL map(TASK_PARAMETERS, const int span, const index_t size, $parameters)
{
    const index_t spans = CEIL_DIV(size, span);
    FOR_EACH_TASK(task) {
        const index_t begin = task % spans * span;
        const int count = MIN(span, size - begin);
        index_t outer = task / spans;
        $locate
        for (int i = 0; i < count; i += LANES) {
            const int n = MIN(LANES, count - i);
            $body
        }
    }
}
