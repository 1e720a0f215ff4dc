// For an operand of ggml_mul_mat or ggml_get_rows: any float, or quantized.
static const enum ggml_type ANY_TYPE = GGML_TYPE_COUNT;

static struct ggml_tensor * weight(
        struct binder b, const char * field, enum ggml_type type, int64_t ne0, int64_t ne1, int64_t ne2, int64_t ne3) {
    char name[64];
    b = child(b, field);
    stored_name(name, $path);
    struct ggml_tensor * w = b.get(name, b.user);
    char * error = b.model->error;
    if (*error) {
        return w;
    }
    if (!w) {
        snprintf(error, sizeof(b.model->error), "the tensor %s is missing", name);
    } else if (w->ne[0] != ne0 || w->ne[1] != ne1 || w->ne[2] != ne2 || w->ne[3] != ne3 || !ggml_is_contiguous(w)) {
        snprintf(error, sizeof(b.model->error),
                "the tensor %s must be contiguous, with ne = [%d, %d, %d, %d], but has [%d, %d, %d, %d]", name,
                (int) ne0, (int) ne1, (int) ne2, (int) ne3, (int) w->ne[0], (int) w->ne[1], (int) w->ne[2], (int) w->ne[3]);
    } else if (type != ANY_TYPE ? w->type != type : w->type >= GGML_TYPE_I8 && w->type <= GGML_TYPE_F64) {
        snprintf(error, sizeof(b.model->error), "the tensor %s cannot have the type %.16s", name, ggml_type_name(w->type));
    }
    return w;
}
