// One pass of a stable merge sort of the positions of an index, or the search for each group's start that ends it.
// Every thread finds by bisection where its own_run element goes, so none waits for another and no loop is long.

// How many of the sorted keys from `begin` to `end` are less than `key`.
INLINE int count_below(GLOBAL const int *keys, int begin, int end, int key)
{
    int low = begin;
    while (low < end) {
        const int middle = low + (end - low) / 2;
        if (keys[middle] < key) low = middle + 1;
        else end = middle;
    }
    return low - begin;
}

KERNEL gpu_group(TASK_PARAMETERS, const int count,
                 const int run,              // elements that are sorted already. RUNS such runs are merged into one
                 GLOBAL const int *keys,     // (count,)
                 GLOBAL const int *members,  // (count,): where each key came from, unless run is 1
                 GLOBAL int *merged_keys,
                 GLOBAL int *results)        // the merged members; or with a run of 0, the starts
{
    FOR_EACH_TASK(task) {
        if (!run) {  // a task is a group
            results[task] = count_below(keys, 0, count, task);
            continue;
        }
        const int key = keys[task], own_run = task / run, first = own_run / RUNS * RUNS;
        int position = first * run + task % run;
        for (int other = first; other < MIN(first + RUNS, CEIL_DIV(count, run)); ++other) {
            const int begin = other * run, end = begin + MIN(run, count - begin);
            // Ties keep their order.
            if (other != own_run) position += count_below(keys, begin, end, key + (other < own_run));
        }
        merged_keys[position] = key;
        results[position] = run == 1 ? task : members[task];
    }
}
