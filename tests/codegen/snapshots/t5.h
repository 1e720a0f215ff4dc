// Call on ggml, for the CPU, CUDA, Metal and Vulkan. Printed by ggml-nd.
// Shapes are in PyTorch's order. Above four axes, the outer ones are merged in ne[3].
//   inputs[0]  inputs_0: i32 (batch, inputs_0_1), from 0 to 99
//   inputs[1]  inputs_1: i32 (batch, inputs_1_1), from 0 to 99
//   outputs[0] f32 (batch, inputs_1_1, 100)

#ifndef T5_H
#define T5_H

#include "ggml.h"

#ifdef __cplusplus
extern "C" {
#endif

#define T5_N_INPUTS   2
#define T5_N_OUTPUTS  1
#define T5_GRAPH_SIZE 1536 // enough for its nodes, and for the tensors that it adds to a context
#define T5_ID         "a9a798e0bfbd5677" // the key ggml_nd.port.id of the weights that were saved with this C

struct t5_embedding {
    struct ggml_tensor * weight;
    char name[64];
};

struct t5_attention_bias {
    struct t5_embedding relative_attention_bias;
    char name[64];
};

struct t5_layer_norm {
    struct ggml_tensor * weight;
    char name[64];
};

struct t5_linear {
    struct ggml_tensor * weight;
    char name[64];
};

struct t5_attention {
    struct t5_linear q, k, v, o;
    char name[64];
};

struct t5_layer_self_attention {
    struct t5_layer_norm layer_norm;
    struct t5_attention SelfAttention;
    char name[64];
};

struct t5_dense_act_dense {
    struct t5_linear wi, wo;
    char name[64];
};

struct t5_layer_ff {
    struct t5_layer_norm layer_norm;
    struct t5_dense_act_dense DenseReluDense;
    char name[64];
};

struct t5_layer_cross_attention {
    struct t5_layer_norm layer_norm;
    struct t5_attention EncDecAttention;
    char name[64];
};

struct t5_block {
    struct t5_layer_self_attention layer_0;
    struct t5_layer_ff layer_1;
    struct t5_layer_cross_attention layer_1_2;
    struct t5_layer_ff layer_2;
    char name[64];
};

struct t5_stack {
    struct t5_embedding embed_tokens;
    struct t5_attention_bias attention_bias;
    struct t5_block block[3];
    struct t5_layer_norm final_layer_norm;
    char name[64];
};

struct t5_for_conditional_generation {
    struct t5_stack encoder, decoder;
    struct t5_linear lm_head;
    char name[64];
};

struct t5 {
    struct t5_for_conditional_generation model;
    char error[256];
};

// Gives the weight of this name, or NULL.
typedef struct ggml_tensor * (*t5_get_tensor)(const char * name, void * user);

// Asks for each weight, and checks its shape and type. If one is wrong, it returns false and sets model->error.
bool t5_bind(struct t5 * model, t5_get_tensor get, void * user);

// Whether the inputs' types and sizes fit. t5_build aborts where they do not.
bool t5_fits(struct ggml_tensor * const inputs[]);

// As t5_fits. Where they do not fit, `error` gets the condition that fails, with its sizes.
bool t5_check(struct ggml_tensor * const inputs[], char error[256]);

// Adds the model's nodes to the context, which may be no_alloc.
// Under ggml's allocator, pass each output to ggml_set_output, or its view_src if it has one.
void t5_build(struct ggml_context * ctx, const struct t5 * m, struct ggml_tensor * const inputs[],
        struct ggml_tensor * outputs[]);

#ifdef __cplusplus
}
#endif

#endif // T5_H
