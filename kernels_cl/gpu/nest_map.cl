{
    // A nest that reduces nothing.
    enum { $sizes };
    $dims
    const int share = $share, first = part * share + LOCAL_ID, end = MIN($outputs, (part + 1) * share);
    if (first < end) {
        $begin
        $batches
    }
}
