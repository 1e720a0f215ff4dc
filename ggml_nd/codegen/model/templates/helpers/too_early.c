static bool too_early(char * error, const char * cause) {
    snprintf(error, 256, "%s", cause);
    return false;
}
