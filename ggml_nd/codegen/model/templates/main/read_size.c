    const struct ggml_tensor * stored_$place = ggml_get_tensor(given.tensors, "size.$size");
    if (!stored_$place || stored_$place->type != GGML_TYPE_I32 || ggml_nelements(stored_$place) != 1) {
        FAIL("%s needs the tensor size.$size, with one i32", given.path);
    }
    int32_t size_$place = 0;
    ggml_backend_tensor_get(stored_$place, &size_$place, 0, sizeof(int32_t));
