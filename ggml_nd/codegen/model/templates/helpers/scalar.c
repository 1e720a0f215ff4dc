// A tensor of one element, which is computed and so needs no data from the caller.
$head
    return ggml_fill(ctx, ggml_arange(ctx, 0, 1, 1), value);
}
