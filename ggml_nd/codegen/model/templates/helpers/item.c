static struct binder item(struct binder b, const char * list, int64_t i) {
    char number[24];
    snprintf(number, sizeof(number), "%lld", (long long) i);
    return child(child(b, list), number);
}
