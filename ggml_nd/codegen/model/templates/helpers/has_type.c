static bool has_type(char * error, struct ggml_tensor * const inputs[], int place, enum ggml_type type) {
    if (inputs[place]->type != type) {
        snprintf(error, 256, "inputs[%d] is %.16s, not %.16s", place, ggml_type_name(inputs[place]->type), ggml_type_name(type));
    }
    return inputs[place]->type == type;
}
