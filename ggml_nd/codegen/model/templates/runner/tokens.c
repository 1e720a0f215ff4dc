//
// tokens
//

int32_t ${name}_best_token(const struct ${name}_array * logits, int64_t item) {
    int64_t per_item = 1, best = 0;
    for (int axis = logits->rank > 1; axis < logits->rank; axis++) {
        per_item *= logits->shape[axis];
    }
    const int64_t count = logits->rank ? logits->shape[logits->rank - 1] : 1;
    const float * row = (const float *) logits->data + (item + 1) * per_item - count;
    float most = -INFINITY;
    for (int64_t i = 0; i < count && !isnan(most); i++) { // as in PyTorch, the first NaN wins
        if (!(row[i] <= most)) {
            most = row[best = i];
        }
    }
    return (int32_t) best;
}

bool ${name}_is_end_token(const struct ${name}_runner * runner, int32_t token) {
    const int64_t id = array_of(runner->keys, "ggml_nd.port.end_tokens", GGUF_TYPE_INT32);
    for (size_t i = 0; id >= 0 && i < gguf_get_arr_n(runner->keys, id); i++) {
        if (((const int32_t *) gguf_get_arr_data(runner->keys, id))[i] == token) {
            return true;
        }
    }
    return false;
}

// GPT-2's vocabulary spells a visible byte as the character of that number, and the 68 others, in order, from U+0100 on.
static int byte_of(int character) {
    const int place = character - 256;
    return place < 0 ? character : place < 33 ? place : place < 67 ? place + 94 : 173;
}

int ${name}_token_text(const struct ${name}_runner * runner, int32_t token, bool is_first, char * text, int size) {
    enum { NORMAL = 1, USER_DEFINED = 4, BYTE = 6 };
    const struct gguf_context * keys = runner->keys;
    const int64_t model = key_of(keys, "tokenizer.ggml.model", GGUF_TYPE_STRING);
    const int64_t prefix = key_of(keys, "tokenizer.ggml.add_space_prefix", GGUF_TYPE_BOOL);
    const int64_t tokens = array_of(keys, "tokenizer.ggml.tokens", GGUF_TYPE_STRING);
    const int64_t types = array_of(keys, "tokenizer.ggml.token_type", GGUF_TYPE_INT32);
    if (model < 0 || tokens < 0 || types < 0) {
        return -1;
    }
    if (token < 0 || (size_t) token >= gguf_get_arr_n(keys, tokens) || (size_t) token >= gguf_get_arr_n(keys, types)) {
        return 0;
    }
    const int32_t type = ((const int32_t *) gguf_get_arr_data(keys, types))[token];
    const bool is_by_bytes = strcmp(gguf_get_val_str(keys, model), "gpt2") == 0;
    const char * start = gguf_get_arr_str(keys, tokens, (size_t) token);
    unsigned byte = 0;
    int count = 0;
    if (type == BYTE && size > 0 && sscanf(start, "<0x%2x>", &byte) == 1) {
        text[count++] = (char) byte;
    }
    for (const char * c = start; (type == NORMAL || type == USER_DEFINED) && *c && count < size; c++) {
        if (type == NORMAL && is_by_bytes && (*c & 0xE0) == 0xC0 && c[1]) {
            text[count++] = (char) byte_of((c[0] & 0x1F) << 6 | (c[1] & 0x3F));
            c++;
        } else if (!is_by_bytes && strncmp(c, "\xE2\x96\x81", 3) == 0) { // SentencePiece's mark for a space
            text[count] = ' ';
            count += !(is_first && c == start && prefix >= 0 && gguf_get_val_bool(keys, prefix));
            c += 2;
        } else {
            text[count++] = *c;
        }
    }
    return count;
}

#endif // ${NAME}_RUNNER_IMPLEMENTATION
