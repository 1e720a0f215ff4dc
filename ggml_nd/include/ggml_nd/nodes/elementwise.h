//
// Elementwise nodes as steps
//

static inline enum ggml_nd_i_step_op ggml_nd_i_activation_of(const struct ggml_tensor * node) {
    if (node->op == GGML_OP_GLU) {
        const enum ggml_glu_op op = ggml_get_glu_op(node);
        return !node->src[1] || node->op_params[1] ? GGML_ND_I_NO_STEP : op == GGML_GLU_OP_SWIGLU ? GGML_ND_I_SWIGLU :
               op == GGML_GLU_OP_GEGLU_ERF ? GGML_ND_I_GEGLU : op == GGML_GLU_OP_REGLU ? GGML_ND_I_REGLU : GGML_ND_I_NO_STEP;
    }
    const struct { enum ggml_unary_op theirs; enum ggml_nd_i_step_op ours; } ops[] = {
        { GGML_UNARY_OP_RELU, GGML_ND_I_RELU }, { GGML_UNARY_OP_SILU, GGML_ND_I_SILU }, { GGML_UNARY_OP_GELU_ERF, GGML_ND_I_GELU },
        { GGML_UNARY_OP_TANH, GGML_ND_I_TANH }, { GGML_UNARY_OP_ELU, GGML_ND_I_ELU },   { GGML_UNARY_OP_SIGMOID, GGML_ND_I_SIGMOID },
        { GGML_UNARY_OP_HARDSWISH, GGML_ND_I_HARDSWISH }, { GGML_UNARY_OP_HARDSIGMOID, GGML_ND_I_HARDSIGMOID } };
    for (size_t k = 0; node->op == GGML_OP_UNARY && k < sizeof(ops)/sizeof(*ops); k++) {
        if (ops[k].theirs == ggml_get_unary_op(node)) {
            return ops[k].ours;
        }
    }
    return GGML_ND_I_NO_STEP;
}

// The step that computes a node on contiguous floats, without its operands, or GGML_ND_I_NO_STEP.
static inline struct ggml_nd_i_step ggml_nd_i_step_of(const struct ggml_tensor * node) {
    const enum ggml_op op = node->op;
    struct ggml_nd_i_step step = { GGML_ND_I_NO_STEP, { 0, 0 }, 0, 0, 0 };
    memcpy(step.numbers, node->op_params, sizeof(step.numbers));
    step.op = op == GGML_OP_ADD ? GGML_ND_I_ADD : op == GGML_OP_SUB ? GGML_ND_I_SUB : op == GGML_OP_MUL ? GGML_ND_I_MUL :
              op == GGML_OP_DIV ? GGML_ND_I_DIV : op == GGML_OP_SQR ? GGML_ND_I_SQR : op == GGML_OP_SIN ? GGML_ND_I_SIN :
              op == GGML_OP_SCALE || op == GGML_OP_DUP ? GGML_ND_I_SCALE : op == GGML_OP_CLAMP ? GGML_ND_I_CLAMP :
              op == GGML_OP_LEAKY_RELU ? GGML_ND_I_LEAKY_RELU : ggml_nd_i_activation_of(node);
    if (step.op == GGML_ND_I_SCALE) {  // adding minus zero keeps the sign of a zero
        step.numbers[0] = op == GGML_OP_DUP ? 1 : step.numbers[0];
        step.numbers[1] = op == GGML_OP_DUP || step.numbers[1] == 0 ? -0.0f : step.numbers[1];
    }
#ifdef GGML_ND_I_HAS_STEPS
    const bool can_run = GGML_ND_I_IS_STRICT;
#else
    const bool can_run = false;
#endif
    const bool suits = can_run && step.op != GGML_ND_I_NO_STEP && ggml_nd_i_is_dense(node) && ggml_nd_i_is_dense(node->src[0]) &&
                       (!node->src[1] || ggml_nd_i_is_dense(node->src[1])) && !ggml_nd_i_has_params_from(node, 2);
    step.op = suits ? step.op : GGML_ND_I_NO_STEP;
    return step;
}

#ifdef GGML_ND_I_HAS_STEPS

// The node's parameters are its step.
GGML_ND_I_KERNEL(one_step) {
    const struct ggml_tensor * a = dst->src[0], * b = dst->src[1] ? dst->src[1] : a;
    const int64_t count = ggml_nelements(dst), vectors = ggml_nd_i_ceil_div(count, 16);
    const struct ggml_nd_i_range own = ggml_nd_i_columns_in(
        ggml_nd_i_span(ggml_nd_i_share(vectors, ith, nth), ggml_nd_i_share(vectors, ith + 1, nth)), 16, count);
    struct ggml_nd_i_step step;
    memcpy(&step, ggml_nd_i_params(dst), sizeof(step));
    for (int64_t at = own.begin; at < own.end; at += 4*GGML_ND_I_PIECE) {
        const struct ggml_nd_i_sheet sheets[] = { { (float *) dst->data + at, 0 }, { (float *) a->data + at, 0 }, { (float *) b->data + at, 0 } };
        GGML_ND_I_WIDEST(ggml_nd_i_run_steps)(&step, 1, sheets, 1, ggml_nd_i_min(4*GGML_ND_I_PIECE, own.end - at));
    }
    GGML_UNUSED(userdata);
}

#endif

// Takes over an activation, which ggml mostly computes one element at a time or on one thread.
static inline bool ggml_nd_i_take_over_activation(struct ggml_tensor * node) {
    struct ggml_nd_i_step step = ggml_nd_i_step_of(node);
    if (step.op <= GGML_ND_I_DIV || step.op == GGML_ND_I_SCALE) {
        return false;
    }
#ifdef GGML_ND_I_HAS_STEPS
    if (ggml_nd_i_take_over(node, ggml_nd_i_one_step, NULL)) {
        step.a = 1;
        step.b = 2;
        memcpy(node->op_params + GGML_ND_I_CUSTOM_PARAMS, &step, sizeof(step));
        return true;
    }
#endif
    return false;
}
