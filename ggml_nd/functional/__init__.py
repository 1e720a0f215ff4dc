"""`torch.nn.functional`'s names, arguments and meaning, on `nd.Tensor` and without torch."""

from typing import TYPE_CHECKING

from ggml_nd.functional import activations, convolutions, layers, norms, pixels, pools, resizing  # noqa: F401 (each fills the table)
from ggml_nd.tensor import table

if TYPE_CHECKING:
    from ggml_nd.functional.activations import *  # noqa: F403
    from ggml_nd.functional.convolutions import *  # noqa: F403
    from ggml_nd.functional.layers import *  # noqa: F403
    from ggml_nd.functional.norms import *  # noqa: F403
    from ggml_nd.functional.pixels import *  # noqa: F403
    from ggml_nd.functional.pools import *  # noqa: F403
    from ggml_nd.functional.resizing import *  # noqa: F403

_shared = ("log_softmax", "sigmoid", "softmax", "tanh")  # PyTorch has these in both places
table.OPERATIONS["functional"] |= {name: table.OPERATIONS["tensor"][name] for name in _shared}
globals().update(table.functions_of("functional"), __all__=list(table.functions_of("functional")))
