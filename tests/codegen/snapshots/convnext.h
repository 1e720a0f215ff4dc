// ConvNeXt on ggml, for the CPU, CUDA, Metal and Vulkan. Printed by ggml-nd.
// Shapes are in PyTorch's order. Above four axes, the outer ones are merged in ne[3].
//   inputs[0]  x: f32 (batch, 3, x_2, x_3)
//   outputs[0] f32 (batch, 10)

#ifndef CONVNEXT_H
#define CONVNEXT_H

#include "ggml.h"

#ifdef __cplusplus
extern "C" {
#endif

#define CONVNEXT_N_INPUTS   1
#define CONVNEXT_N_OUTPUTS  1
#define CONVNEXT_GRAPH_SIZE 768 // enough for its nodes, and for the tensors that it adds to a context
#define CONVNEXT_ID         "f1604c6fc84e02c4" // the key ggml_nd.port.id of the weights that were saved with this C

struct convnext_conv2d {
    bool is_reordered, has_planar_windows;
    int64_t kernel_size, in_channels;
    struct ggml_tensor * weight; // or NULL
    struct ggml_tensor * bias;
    struct ggml_tensor * weight_2; // or NULL
    char name[64];
};

struct convnext_layer_norm2d {
    int64_t normalized_shape;
    struct ggml_tensor * weight;
    struct ggml_tensor * bias;
    char name[64];
};

struct convnext_layer_norm {
    struct ggml_tensor * weight;
    struct ggml_tensor * bias;
    char name[64];
};

struct convnext_linear {
    struct ggml_tensor * weight;
    struct ggml_tensor * bias;
    char name[64];
};

struct convnext_mlp {
    struct convnext_linear fc1, fc2;
    char name[64];
};

struct convnext_conv_next_block {
    struct ggml_tensor * gamma;
    struct convnext_conv2d conv_dw;
    struct convnext_layer_norm norm;
    struct convnext_mlp mlp;
    char name[64];
};

struct convnext_conv_next_stage {
    bool has_downsample_0;
    struct convnext_conv_next_block blocks[1];
    struct convnext_layer_norm2d downsample_0;
    struct convnext_conv2d downsample_1;
    char name[64];
};

struct convnext_norm_mlp_classifier_head {
    struct convnext_layer_norm2d norm;
    struct convnext_linear fc;
    char name[64];
};

struct convnext {
    struct convnext_conv2d stem_0;
    struct convnext_layer_norm2d stem_1;
    struct convnext_conv_next_stage stages[4];
    struct convnext_norm_mlp_classifier_head head;
    char error[256];
};

// Gives the weight of this name, or NULL.
typedef struct ggml_tensor * (*convnext_get_tensor)(const char * name, void * user);

// Asks for each weight, and checks its shape and type. If one is wrong, it returns false and sets model->error.
bool convnext_bind(struct convnext * model, convnext_get_tensor get, void * user);

// Whether the inputs' types and sizes fit. convnext_build aborts where they do not.
bool convnext_fits(struct ggml_tensor * const inputs[]);

// As convnext_fits. Where they do not fit, `error` gets the condition that fails, with its sizes.
bool convnext_check(struct ggml_tensor * const inputs[], char error[256]);

// Adds the model's nodes to the context, which may be no_alloc.
// Under ggml's allocator, pass each output to ggml_set_output, or its view_src if it has one.
void convnext_build(struct ggml_context * ctx, const struct convnext * m, struct ggml_tensor * const inputs[],
        struct ggml_tensor * outputs[]);

#ifdef __cplusplus
}
#endif

#endif // CONVNEXT_H
