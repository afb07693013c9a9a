{
    // A nest that reduces nothing.
    enum { $sizes };
    $dims
    const int share = $share, end = MIN($outputs, (part + 1) * share);
    $begin
    $batches
}
