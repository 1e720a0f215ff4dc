"""The lazy N-d tensor, and its operations as functions."""

from typing import TYPE_CHECKING

from ggml_nd.runtime.program import Program as Program
from ggml_nd.tensor import (  # noqa: F401 (each fills the table)
    arithmetic,
    bits,
    elementwise,
    indexing,
    joins,
    logic,
    lookups,
    products,
    reductions,
    scattering,
    sorting,
    special_functions,
    table,
)
from ggml_nd.tensor.context import Context as Context
from ggml_nd.tensor.tensor import Tensor as Tensor
from ggml_nd.tensor.tensor import add_operations

if TYPE_CHECKING:
    from ggml_nd.tensor.arithmetic import *  # noqa: F403
    from ggml_nd.tensor.elementwise import *  # noqa: F403
    from ggml_nd.tensor.joins import *  # noqa: F403
    from ggml_nd.tensor.logic import *  # noqa: F403
    from ggml_nd.tensor.lookups import *  # noqa: F403
    from ggml_nd.tensor.products import *  # noqa: F403
    from ggml_nd.tensor.reductions import *  # noqa: F403
    from ggml_nd.tensor.scattering import *  # noqa: F403
    from ggml_nd.tensor.sorting import *  # noqa: F403
    from ggml_nd.tensor.special_functions import *  # noqa: F403

add_operations()
globals().update(table.functions_of("tensor"), __all__=["Context", "Program", "Tensor", *table.functions_of("tensor")])
