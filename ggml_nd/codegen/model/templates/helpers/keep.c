// Copies x to its place when the call ends.
$head
    GGML_UNUSED(ctx);
    writes->places[writes->count] = place;
    writes->values[writes->count++] = x;
}
