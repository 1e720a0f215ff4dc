// Where in the model the weights that are asked for lie.
struct binder {
    struct $name * model;
    ${name}_get_tensor get;
    void * user;
    char path[$path_bytes];
};
