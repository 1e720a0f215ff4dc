static struct binder root(struct binder b) {
    b.path[0] = '\0';
    return b;
}
