// A caller's view may have gaps, or an offset that some devices cannot read from.
static struct ggml_tensor * dense(struct ggml_context * ctx, struct ggml_tensor * x) {
    if ($is_misread) {
        // $cuda_remark.
        return $careful_copy;
    }
    return x->view_src || !ggml_is_contiguous(x) ? ggml_cont(ctx, x) : x;
}
