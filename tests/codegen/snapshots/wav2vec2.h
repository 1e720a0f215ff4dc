// Call on ggml, for the CPU, CUDA, Metal and Vulkan. Printed by ggml-nd.
// Shapes are in PyTorch's order. Above four axes, the outer ones are merged in ne[3].
//   inputs[0]  inputs_0: f32 (batch, inputs_0_1)
//   outputs[0] f32 (batch, inputs_0_1//10 - 1, 32)

#ifndef WAV2VEC2_H
#define WAV2VEC2_H

#include "ggml.h"

#ifdef __cplusplus
extern "C" {
#endif

#define WAV2VEC2_N_INPUTS   1
#define WAV2VEC2_N_OUTPUTS  1
#define WAV2VEC2_GRAPH_SIZE 512 // enough for its nodes, and for the tensors that it adds to a context
#define WAV2VEC2_ID         "28b1cc0468b67387" // the key ggml_nd.port.id of the weights that were saved with this C

struct wav2vec2_conv1d {
    int64_t stride, kernel_size;
    struct ggml_tensor * weight;
    char name[64];
};

struct wav2vec2_group_norm {
    struct ggml_tensor * weight;
    struct ggml_tensor * bias;
    char name[64];
};

struct wav2vec2_wav2_vec2_group_norm_conv_layer {
    struct wav2vec2_conv1d conv;
    struct wav2vec2_group_norm layer_norm;
    char name[64];
};

struct wav2vec2_wav2_vec2_no_layer_norm_conv_layer {
    struct wav2vec2_conv1d conv;
    char name[64];
};

struct wav2vec2_wav2_vec2_feature_encoder {
    struct wav2vec2_wav2_vec2_group_norm_conv_layer conv_layers_0;
    struct wav2vec2_wav2_vec2_no_layer_norm_conv_layer conv_layers_1;
    char name[64];
};

struct wav2vec2_layer_norm {
    struct ggml_tensor * weight;
    struct ggml_tensor * bias;
    char name[64];
};

struct wav2vec2_linear {
    struct ggml_tensor * weight;
    struct ggml_tensor * bias;
    char name[64];
};

struct wav2vec2_wav2_vec2_feature_projection {
    struct wav2vec2_layer_norm layer_norm;
    struct wav2vec2_linear projection;
    char name[64];
};

struct wav2vec2_parametrized_conv1d {
    struct ggml_tensor * parametrizations_weight_original1;
    struct ggml_tensor * bias;
    char name[64];
};

struct wav2vec2_wav2_vec2_positional_conv_embedding {
    struct wav2vec2_parametrized_conv1d conv;
    char name[64];
};

struct wav2vec2_wav2_vec2_attention {
    struct wav2vec2_linear q_proj, k_proj, v_proj, out_proj;
    char name[64];
};

struct wav2vec2_wav2_vec2_feed_forward {
    struct wav2vec2_linear intermediate_dense, output_dense;
    char name[64];
};

struct wav2vec2_wav2_vec2_encoder_layer {
    struct wav2vec2_wav2_vec2_attention attention;
    struct wav2vec2_layer_norm layer_norm;
    struct wav2vec2_wav2_vec2_feed_forward feed_forward;
    struct wav2vec2_layer_norm final_layer_norm;
    char name[64];
};

struct wav2vec2_wav2_vec2_encoder {
    struct wav2vec2_wav2_vec2_positional_conv_embedding pos_conv_embed;
    struct wav2vec2_layer_norm layer_norm;
    struct wav2vec2_wav2_vec2_encoder_layer layers[2];
    char name[64];
};

struct wav2vec2_wav2_vec2_model {
    struct wav2vec2_wav2_vec2_feature_encoder feature_extractor;
    struct wav2vec2_wav2_vec2_feature_projection feature_projection;
    struct wav2vec2_wav2_vec2_encoder encoder;
    char name[64];
};

struct wav2vec2 {
    struct wav2vec2_wav2_vec2_model model;
    char error[256];
};

// Gives the weight of this name, or NULL.
typedef struct ggml_tensor * (*wav2vec2_get_tensor)(const char * name, void * user);

// Asks for each weight, and checks its shape and type. If one is wrong, it returns false and sets model->error.
bool wav2vec2_bind(struct wav2vec2 * model, wav2vec2_get_tensor get, void * user);

// Whether the inputs' types and sizes fit. wav2vec2_build aborts where they do not.
bool wav2vec2_fits(struct ggml_tensor * const inputs[]);

// As wav2vec2_fits. Where they do not fit, `error` gets the condition that fails, with its sizes.
bool wav2vec2_check(struct ggml_tensor * const inputs[], char error[256]);

// Adds the model's nodes to the context, which may be no_alloc.
// Under ggml's allocator, pass each output to ggml_set_output, or its view_src if it has one.
void wav2vec2_build(struct ggml_context * ctx, const struct wav2vec2 * m, struct ggml_tensor * const inputs[],
        struct ggml_tensor * outputs[]);

#ifdef __cplusplus
}
#endif

#endif // WAV2VEC2_H
