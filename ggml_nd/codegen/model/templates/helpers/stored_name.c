// ggml's names have 63 bytes. A longer one becomes its FNV-1a hash, a tilde, and its last 54 bytes.
static void stored_name(char * name, const char * path) {
    const size_t length = strlen(path);
    if (length < 64) {
        memcpy(name, path, length + 1);
        return;
    }
    uint32_t hash = 2166136261u;
    for (size_t i = 0; i < length; i++) {
        hash = (hash ^ (unsigned char) path[i]) * 16777619u;
    }
    const char * end = path + length - 54;
    while ((*end & 0xC0) == 0x80) {
        end++; // to a whole character of UTF-8
    }
    snprintf(name, 64, "%08x~%.54s", (unsigned) hash, end);
}
