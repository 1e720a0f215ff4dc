// Each module's result passes through here.
static struct ggml_tensor * named(struct ggml_tensor * cur, const char * name) {
    return ggml_set_name(cur, name);
}
