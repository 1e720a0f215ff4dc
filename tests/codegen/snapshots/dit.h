// Call on ggml, for the CPU, CUDA, Metal and Vulkan. Printed by ggml-nd.
// Shapes are in PyTorch's order. Above four axes, the outer ones are merged in ne[3].
//   inputs[0]  inputs_0: f32 (2, 4, 8, 8)
//   inputs[1]  inputs_1: f32 (2,)
//   inputs[2]  inputs_2: i32 (2,), from 0 to 10
//   outputs[0] f32 (2, 4, 8, 8)

#ifndef DIT_H
#define DIT_H

#include "ggml.h"

#ifdef __cplusplus
extern "C" {
#endif

#define DIT_N_INPUTS   3
#define DIT_N_OUTPUTS  1
#define DIT_GRAPH_SIZE 768 // enough for its nodes, and for the tensors that it adds to a context
#define DIT_ID         "3e44009b2bb78cd0" // the key ggml_nd.port.id of the weights that were saved with this C

struct dit_conv2d {
    struct ggml_tensor * weight;
    struct ggml_tensor * bias;
    char name[64];
};

struct dit_patch_embed {
    struct ggml_tensor * pos_embed;
    struct dit_conv2d proj;
    char name[64];
};

struct dit_timesteps {
    struct ggml_tensor * table;
    char name[64];
};

struct dit_emb {
    struct dit_timesteps time_proj;
    char name[64];
};

struct dit_linear {
    struct ggml_tensor * weight;
    struct ggml_tensor * bias;
    char name[64];
};

struct dit_timestep_embedding {
    struct dit_linear linear_1, linear_2;
    char name[64];
};

struct dit_embedding {
    struct ggml_tensor * weight;
    char name[64];
};

struct dit_label_embedding {
    struct dit_embedding embedding_table;
    char name[64];
};

struct dit_combined_timestep_label_embeddings {
    bool has_time_proj;
    struct dit_timestep_embedding timestep_embedder;
    struct dit_label_embedding class_embedder;
    struct dit_timesteps time_proj;
    char name[64];
};

struct dit_ada_layer_norm_zero {
    struct dit_combined_timestep_label_embeddings emb;
    struct dit_linear linear;
    char name[64];
};

struct dit_attention {
    struct dit_linear to_q, to_k, to_v, to_out[1];
    char name[64];
};

struct dit_gelu {
    struct dit_linear proj;
    char name[64];
};

struct dit_feed_forward {
    struct dit_gelu net_0;
    struct dit_linear net_2;
    char name[64];
};

struct dit_basic_transformer_block {
    struct dit_ada_layer_norm_zero norm1;
    struct dit_attention attn1;
    struct dit_feed_forward ff;
    char name[64];
};

struct dit_di_t_transformer2d_model {
    struct dit_patch_embed pos_embed;
    struct dit_emb emb;
    struct dit_basic_transformer_block transformer_blocks[2];
    struct dit_combined_timestep_label_embeddings transformer_blocks_norm1_emb[1];
    struct dit_linear proj_out_1, proj_out_2;
    char name[64];
};

struct dit {
    struct dit_di_t_transformer2d_model model;
    char error[256];
};

// Gives the weight of this name, or NULL.
typedef struct ggml_tensor * (*dit_get_tensor)(const char * name, void * user);

// Asks for each weight, and checks its shape and type. If one is wrong, it returns false and sets model->error.
bool dit_bind(struct dit * model, dit_get_tensor get, void * user);

// Whether the inputs' types and sizes fit. dit_build aborts where they do not.
bool dit_fits(struct ggml_tensor * const inputs[]);

// As dit_fits. Where they do not fit, `error` gets the condition that fails, with its sizes.
bool dit_check(struct ggml_tensor * const inputs[], char error[256]);

// Adds the model's nodes to the context, which may be no_alloc.
// Under ggml's allocator, pass each output to ggml_set_output, or its view_src if it has one.
void dit_build(struct ggml_context * ctx, const struct dit * m, struct ggml_tensor * const inputs[],
        struct ggml_tensor * outputs[]);

#ifdef __cplusplus
}
#endif

#endif // DIT_H
