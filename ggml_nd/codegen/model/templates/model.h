$title

#ifndef ${NAME}_H
#define ${NAME}_H

#include "ggml.h"

#ifdef __cplusplus
extern "C" {
#endif

#define ${NAME}_N_INPUTS   $input_count
#define ${NAME}_N_OUTPUTS  $output_count
#define ${NAME}_GRAPH_SIZE $graph_size // enough for its nodes, and for the tensors that it adds to a context
#define ${NAME}_ID         "$id" // the key ggml_nd.port.id of the weights that were saved with this C

$structs
// Gives the weight of this name, or NULL.
typedef struct ggml_tensor * (*${name}_get_tensor)(const char * name, void * user);

// Asks for each weight, and checks its shape and type. If one is wrong, it returns false and sets model->error.
bool ${name}_bind(struct $name * model, ${name}_get_tensor get, void * user);

// Whether the inputs' types and sizes fit. ${name}_build aborts where they do not.
$fits
// As ${name}_fits. Where they do not fit, `error` gets the condition that fails, with its sizes.
$check
// Adds the model's nodes to the context, which may be no_alloc.
// Under ggml's allocator, pass each output to ggml_set_output, or its view_src if it has one.
$build
#ifdef __cplusplus
}
#endif

#endif // ${NAME}_H
