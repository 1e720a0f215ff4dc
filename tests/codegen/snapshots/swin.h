// SwinTransformer on ggml, for the CPU, CUDA, Metal and Vulkan. Printed by ggml-nd.
// Shapes are in PyTorch's order. Above four axes, the outer ones are merged in ne[3].
//   inputs[0]  x: f32 (2, 3, 32, 32)
//   outputs[0] f32 (2, 10)

#ifndef SWIN_H
#define SWIN_H

#include "ggml.h"

#ifdef __cplusplus
extern "C" {
#endif

#define SWIN_N_INPUTS   1
#define SWIN_N_OUTPUTS  1
#define SWIN_GRAPH_SIZE 768 // enough for its nodes, and for the tensors that it adds to a context
#define SWIN_ID         "0308a56fd052ff69" // the key ggml_nd.port.id of the weights that were saved with this C

struct swin_conv2d {
    struct ggml_tensor * weight;
    struct ggml_tensor * bias;
    char name[64];
};

struct swin_layer_norm {
    struct ggml_tensor * weight;
    struct ggml_tensor * bias;
    char name[64];
};

struct swin_patch_embed {
    struct swin_conv2d proj;
    struct swin_layer_norm norm;
    char name[64];
};

struct swin_linear {
    struct ggml_tensor * weight;
    struct ggml_tensor * bias; // or NULL
    char name[64];
};

struct swin_softmax {
    struct ggml_tensor * relative_position_bias_table; // or NULL
    struct ggml_tensor * attn_mask; // or NULL
    char name[64];
};

struct swin_window_attention {
    int64_t num_heads;
    struct ggml_tensor * relative_position_bias_table; // or NULL
    struct swin_linear qkv;
    struct swin_softmax softmax;
    struct swin_linear proj;
    char name[64];
};

struct swin_mlp {
    struct swin_linear fc1, fc2;
    char name[64];
};

struct swin_transformer_block {
    int64_t target_shift_size;
    struct swin_layer_norm norm1;
    struct swin_window_attention attn;
    struct swin_layer_norm norm2;
    struct swin_mlp mlp;
    char name[64];
};

struct swin_patch_merging {
    struct swin_layer_norm norm;
    struct swin_linear reduction;
    char name[64];
};

struct swin_transformer_stage {
    bool has_downsample;
    struct swin_transformer_block blocks[2];
    struct swin_patch_merging downsample;
    char name[64];
};

struct swin_classifier_head {
    struct swin_linear fc;
    char name[64];
};

struct swin {
    struct swin_patch_embed patch_embed;
    struct swin_transformer_stage layers[2];
    struct swin_layer_norm norm;
    struct swin_classifier_head head;
    char error[256];
};

// Gives the weight of this name, or NULL.
typedef struct ggml_tensor * (*swin_get_tensor)(const char * name, void * user);

// Asks for each weight, and checks its shape and type. If one is wrong, it returns false and sets model->error.
bool swin_bind(struct swin * model, swin_get_tensor get, void * user);

// Whether the inputs' types and sizes fit. swin_build aborts where they do not.
bool swin_fits(struct ggml_tensor * const inputs[]);

// As swin_fits. Where they do not fit, `error` gets the condition that fails, with its sizes.
bool swin_check(struct ggml_tensor * const inputs[], char error[256]);

// Adds the model's nodes to the context, which may be no_alloc.
// Under ggml's allocator, pass each output to ggml_set_output, or its view_src if it has one.
void swin_build(struct ggml_context * ctx, const struct swin * m, struct ggml_tensor * const inputs[],
        struct ggml_tensor * outputs[]);

#ifdef __cplusplus
}
#endif

#endif // SWIN_H
