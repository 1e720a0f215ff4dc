$head
    return ggml_nrows(x) < 65536 ? ggml_rms_norm(ctx, x, eps) : spelled_rms_norm(ctx, x, eps);
}
