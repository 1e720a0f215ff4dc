// A copy of the table, with these rows at these places. ggml_set_rows writes in place.
$head
    return ggml_set_rows(ctx, ggml_dup(ctx, table), rows, places);
}
