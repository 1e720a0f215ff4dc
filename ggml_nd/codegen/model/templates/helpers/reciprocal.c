// 1 / x
$head
    return ggml_div(ctx, ggml_fill(ctx, x, 1.0f), x);
}
