"""The primitives. Each op lies in one place with its shape rule, its range, its expansion and its lowering.

An op takes and gives f32 unless it says otherwise.
"""

from ggml_nd.compiler.ir.ops.attention import *  # noqa: F403
from ggml_nd.compiler.ir.ops.elementwise import *  # noqa: F403
from ggml_nd.compiler.ir.ops.guards import *  # noqa: F403
from ggml_nd.compiler.ir.ops.images import *  # noqa: F403
from ggml_nd.compiler.ir.ops.joins import *  # noqa: F403
from ggml_nd.compiler.ir.ops.leaves import *  # noqa: F403
from ggml_nd.compiler.ir.ops.masks import *  # noqa: F403
from ggml_nd.compiler.ir.ops.products import *  # noqa: F403
from ggml_nd.compiler.ir.ops.recurrences import *  # noqa: F403
from ggml_nd.compiler.ir.ops.rows import *  # noqa: F403
from ggml_nd.compiler.ir.ops.state import *  # noqa: F403
from ggml_nd.compiler.ir.ops.user_calls import *  # noqa: F403
