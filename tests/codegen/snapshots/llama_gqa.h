// Call on ggml, for the CPU, CUDA, Metal and Vulkan. Printed by ggml-nd.
// Shapes are in PyTorch's order. Above four axes, the outer ones are merged in ne[3].
//   inputs[0]  inputs_0: i32 (batch, inputs_0_1), from 0 to 99
//   outputs[0] f32 (batch, inputs_0_1, 100)

#ifndef LLAMA_GQA_H
#define LLAMA_GQA_H

#include "ggml.h"

#ifdef __cplusplus
extern "C" {
#endif

#define LLAMA_GQA_N_INPUTS   1
#define LLAMA_GQA_N_OUTPUTS  1
#define LLAMA_GQA_GRAPH_SIZE 512 // enough for its nodes, and for the tensors that it adds to a context
#define LLAMA_GQA_ID         "f4474df9b7874770" // the key ggml_nd.port.id of the weights that were saved with this C

struct llama_gqa_embedding {
    struct ggml_tensor * weight;
    char name[64];
};

struct llama_gqa_llama_rms_norm {
    struct ggml_tensor * weight;
    char name[64];
};

struct llama_gqa_linear {
    struct ggml_tensor * weight;
    char name[64];
};

struct llama_gqa_llama_attention {
    struct llama_gqa_linear q_proj, k_proj, v_proj, o_proj;
    char name[64];
};

struct llama_gqa_llama_mlp {
    struct llama_gqa_linear gate_proj, up_proj, down_proj;
    char name[64];
};

struct llama_gqa_llama_decoder_layer {
    struct llama_gqa_llama_rms_norm input_layernorm;
    struct llama_gqa_llama_attention self_attn;
    struct llama_gqa_llama_rms_norm post_attention_layernorm;
    struct llama_gqa_llama_mlp mlp;
    char name[64];
};

struct llama_gqa_llama_model {
    struct llama_gqa_embedding embed_tokens;
    struct llama_gqa_llama_decoder_layer layers[2];
    struct llama_gqa_llama_rms_norm norm;
    char name[64];
};

struct llama_gqa_llama_for_causal_lm {
    struct llama_gqa_llama_model model;
    struct llama_gqa_linear lm_head;
    char name[64];
};

struct llama_gqa {
    struct llama_gqa_llama_for_causal_lm model;
    char error[256];
};

// Gives the weight of this name, or NULL.
typedef struct ggml_tensor * (*llama_gqa_get_tensor)(const char * name, void * user);

// Asks for each weight, and checks its shape and type. If one is wrong, it returns false and sets model->error.
bool llama_gqa_bind(struct llama_gqa * model, llama_gqa_get_tensor get, void * user);

// Whether the inputs' types and sizes fit. llama_gqa_build aborts where they do not.
bool llama_gqa_fits(struct ggml_tensor * const inputs[]);

// As llama_gqa_fits. Where they do not fit, `error` gets the condition that fails, with its sizes.
bool llama_gqa_check(struct ggml_tensor * const inputs[], char error[256]);

// Adds the model's nodes to the context, which may be no_alloc.
// Under ggml's allocator, pass each output to ggml_set_output, or its view_src if it has one.
void llama_gqa_build(struct ggml_context * ctx, const struct llama_gqa * m, struct ggml_tensor * const inputs[],
        struct ggml_tensor * outputs[]);

#ifdef __cplusplus
}
#endif

#endif // LLAMA_GQA_H
