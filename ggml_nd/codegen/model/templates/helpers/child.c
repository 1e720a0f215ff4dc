static struct binder child(struct binder b, const char * name) {
    const size_t used = strlen(b.path), room = sizeof(b.path) - used;
    const int length = snprintf(b.path + used, room, "%s%s", used && *name ? "." : "", name);
    GGML_ASSERT((size_t) length < room);
    return b;
}
