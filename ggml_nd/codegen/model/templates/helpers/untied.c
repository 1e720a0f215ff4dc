// The file has each of these weights once, under the second name.
static const char * untied(const char * path) {
    static const char * const names[][2] = {
$aliases
    };
    for (size_t i = 0; i < sizeof(names) / sizeof(names[0]); i++) {
        if (strcmp(path, names[i][0]) == 0) {
            return names[i][1];
        }
    }
    return path;
}
