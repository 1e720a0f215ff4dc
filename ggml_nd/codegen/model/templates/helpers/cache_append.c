// Writes x, which is [row, heads, tokens, batch], to these cells of the cache in place, and gives its first `length` cells.
$head
    return cache_rows(ctx, ggml_set_rows(ctx, cache, ggml_permute(ctx, x, 0, 2, 1, 3), cells), length);
}
