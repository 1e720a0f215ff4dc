// Through ggml 0.21, ggml_clamp overwrites its input.
$head
    return ggml_clamp(ctx, ggml_dup(ctx, x), least, most);
}
