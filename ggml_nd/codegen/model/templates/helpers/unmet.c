static bool unmet(char * error, const char * condition, const char * names, const int64_t * values, size_t count) {
    int used = snprintf(error, 256, "%.140s does not hold for %.60s =", condition, names);
    for (size_t i = 0; i < count && used < 230; i++) {
        used += snprintf(error + used, 24, "%s %lld", i ? "," : "", (long long) values[i]);
    }
    return false;
}
