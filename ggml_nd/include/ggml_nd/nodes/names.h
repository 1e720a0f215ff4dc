//
// What a profile says of a node, before that is fused or taken over
//

static inline const char * ggml_nd_i_name_of(const struct ggml_tensor * node) {
    if (ggml_nd_i_is_own_op(node, GGML_ND_I_CONV)) {
        const struct ggml_nd_i_windows w = ggml_nd_i_windows_of(node);
        return ggml_nd_i_is_channelwise(&w) ? "ND_CONV channelwise" : ggml_nd_i_suits_winograd(&w) ? "ND_CONV 3x3" :
               ggml_nd_i_is_pointwise(&w) ? "ND_CONV 1x1" : "ND_CONV";
    }
    return ggml_nd_i_is_own_op(node, GGML_ND_I_GROUP_NORM) ? "ND_GROUP_NORM" : ggml_nd_i_is_own_op(node, GGML_ND_I_ATTENTION) ? "ND_ATTENTION" :
           node->op == GGML_OP_CUSTOM ? "ND_PERMUTE" : ggml_op_desc(node);
}

// For each element of the result of one of our own ops. Any other node gives 0.
static inline double ggml_nd_i_multiply_adds_of(const struct ggml_tensor * node) {
    if (ggml_nd_i_is_own_op(node, GGML_ND_I_ATTENTION)) {
        return (double) node->src[1]->ne[2]*(double) (node->src[0]->ne[0] + node->ne[0])/(double) node->ne[0];
    }
    return ggml_nd_i_is_own_op(node, GGML_ND_I_CONV) ? (double) node->src[0]->ne[0] : 0;
}
