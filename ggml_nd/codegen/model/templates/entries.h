$title

#ifndef ${NAME}_H
#define ${NAME}_H

#include "ggml.h"

#ifdef __cplusplus
extern "C" {
#endif

#define ${NAME}_GRAPH_SIZE $graph_size // enough for the nodes of any call, and for the tensors that it adds to a context
#define ${NAME}_STATE_SIZE $state_size // the number of tensors in the state
#define ${NAME}_REWINDS    $rewinds
#define ${NAME}_ID         "$id" // the key ggml_nd.port.id of the weights that were saved with this C

$structs
// Gives the weight of this name, or NULL.
typedef struct ggml_tensor * (*${name}_get_tensor)(const char * name, void * user);

// Asks for each weight, and checks its shape and type. If one is wrong, it returns false and sets model->error.
bool ${name}_bind(struct $name * model, ${name}_get_tensor get, void * user);

// What calls change. One model serves any number of these.
$state
// Makes the state's tensors, for the limits that it has been given. The caller allocates them, and need not fill them.
// `type` is f32 or f16, for the tensors that only attention reads.
$init
// Goes back to the start.$after_clear
$clear
// Goes back to this length of the caches, or returns false.
$rewind
// For each entry:
//   _fits     says whether the state and the inputs' types and sizes fit. _build aborts where they do not.
//   _check    does the same. Where they do not fit, `error` gets the condition that fails, with its sizes.
//   _build    adds the call's nodes to the context, which may be no_alloc, and to the graph. Under ggml's allocator,
//             pass each output to ggml_set_output, or its view_src if it has one.
//   _advance  updates the state's lengths, once the graph has been computed. A graph is right while they stay the same.

$entries
#ifdef __cplusplus
}
#endif

#endif // ${NAME}_H
