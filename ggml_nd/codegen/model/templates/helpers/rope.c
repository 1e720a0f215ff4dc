// Rotary positions. x is [head size, heads, tokens, batch], and each token has one position.
$head
    return ggml_rope_ext(ctx, x, positions, factors, n_dims, mode, 0, freq_base, freq_scale, 0.0f, attn_factor, 0.0f, 0.0f);
}
