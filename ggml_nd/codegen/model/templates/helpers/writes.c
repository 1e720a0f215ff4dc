// What a call writes at its end, when nothing reads the old values any more.
struct writes {
    struct ggml_tensor * places[$most_writes], * values[$most_writes];
    int count;
};
