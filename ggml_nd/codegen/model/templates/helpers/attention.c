// q is [head size, heads, tokens, batch], and so is the result. k and v may have fewer heads, which ggml broadcasts.
// The mask is f16 [keys, tokens], or NULL.
$head
    q = ggml_permute(ctx, q, 0, 2, 1, 3);
    k = ggml_permute(ctx, k, 0, 2, 1, 3);
    v = ggml_permute(ctx, v, 0, 2, 1, 3);
    struct ggml_tensor * cur = ggml_flash_attn_ext(ctx, q, k, v, mask, scale, max_bias, softcap);
    cur->op_params[3] = GGML_PREC_F32; // or GPUs sum in f16; ggml's function for this differs between versions
    return cur;
}
