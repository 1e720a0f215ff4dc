"""Functions as text that compiles or runs by itself: with their includes or imports, or as a whole header."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from ggml_nd.calls.arguments import OWN_PREFIX, spell
from ggml_nd.codegen.flat_functions import definition_of
from ggml_nd.codegen.function_spec import FunctionSpec
from ggml_nd.codegen.printer import Printer
from ggml_nd.codegen.tree import FunctionDefinition, functions_in
from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.expressions import Language
from ggml_nd.shapes.reals import Real


def _includes(functions: Sequence[FunctionSpec]) -> str:
    """The headers that the functions need beside ggml.h."""
    variants = [variant for function in functions for variant in (function, function.otherwise) if variant]
    spelled = [spell(node) for function in variants for node in function.program.nodes]
    values = (value for _, arguments in spelled for value in arguments)
    needs_math = any(isinstance(v, Real) or (isinstance(v, float) and not math.isfinite(v)) for v in values)
    return (
        '#include "ggml_nd.h"\n' * any(name.startswith(OWN_PREFIX) for name, _ in spelled)
        + "#include <math.h>\n" * needs_math
    )


def source_of(definition: FunctionDefinition, specs: Sequence[FunctionSpec], language: Language) -> str:
    """The text of a function that was built from these specs. As C, it is valid C99 and C++."""
    if language is Language.C:
        return "\n".join(filter(None, [_includes(specs), Printer().text([definition])]))
    if any(name.startswith(OWN_PREFIX) for name in functions_in([definition])):
        raise GgmlNdError("ggml-python has no one-pass operator to print; Plan.build can add it to a ggml-python graph")
    return "import ggml\n\n\n" + Printer(language).text([definition])


def to_c(function: FunctionSpec) -> str:
    return source_of(definition_of(function), [function], Language.C)


def to_python(function: FunctionSpec) -> str:
    return source_of(definition_of(function), [function], Language.PYTHON)


def to_c_header(functions: Sequence[tuple[Sequence[str], FunctionSpec]], guard: str) -> str:
    """Each function comes with the C++ namespaces around it, outermost first."""
    includes = _includes([function for _, function in functions])
    parts = [f'#ifndef {guard}\n#define {guard}\n\n#include "ggml.h"\n{includes}']
    for namespaces, group in itertools.groupby(functions, key=lambda entry: entry[0]):
        listings = [Printer().text([definition_of(function)]) for _, function in group]
        if namespaces:  # they open one by one, since `namespace a::b` needs C++17
            opening = " ".join(f"namespace {name} {{" for name in namespaces)
            listings = [f"{opening}\n", *listings, f"{'}' * len(namespaces)} // namespace {'::'.join(namespaces)}\n"]
        parts += listings
    return "\n".join([*parts, f"#endif // {guard}\n"])
