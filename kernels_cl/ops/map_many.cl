// One pointwise program over several sets of dense arrays, such as each parameter with its gradient.
// A task is `span` neighbouring elements of one set.

KERNEL map_many(TASK_PARAMETERS, const int span, $parameters)
{
    FOR_EACH_TASK(task) {
        $declare
        int size = 0, before = 0;  // this task's set, and the tasks of those before it
        $choose
        const int begin = (task - before) * span, end = MIN(size, begin + span);
        for (int i = begin; i < end; i += LANES) {
            const int n = MIN(LANES, end - i);
            $body
        }
    }
}
