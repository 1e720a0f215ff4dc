"""From a source and the command's flags to a program, and to the check that suits it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch import exporting
from ggml_nd.frontends.torch.arguments import Example
from ggml_nd.frontends.torch.call import Call
from ggml_nd.frontends.torch.module_paths import blaming
from ggml_nd.frontends.torch.programs import traced_program
from ggml_nd.frontends.torch.recording import is_stateless
from ggml_nd.frontends.torch.snapshots import left_as_found
from ggml_nd.patterns.sizes import parse_assignments
from ggml_nd.runtime.entries import Entries
from ggml_nd.runtime.memory import Array
from ggml_nd.runtime.program_graph import FORWARD
from ggml_nd.tensor import Context
from ggml_nd.tools.port import examples
from ggml_nd.tools.port.call_checking import CallCheck
from ggml_nd.tools.port.checking import Check
from ggml_nd.tools.port.sources import ModelSource, tokenizer_of


class ReadModel(NamedTuple):
    entries: Entries
    used_weights: list[str]
    check_of: Callable[..., Check | CallCheck]


class ModelReader:
    def __init__(
        self,
        source: ModelSource,
        shapes: Sequence[str],
        sizes: Sequence[str],
        ctx: Context,
        progress: Callable[[str], None],
    ) -> None:
        self._source, self._shapes, self._sizes, self._ctx, self._progress = (
            source,
            shapes,
            parse_assignments(sizes),
            ctx,
            progress,
        )

    def _with_entries(self, module: Any, calls: Sequence[Call], declared: Any) -> ReadModel:
        self._progress("exporting its entries with torch.export")
        program = traced_program(module, calls, self._ctx, self._source.ops, declared)
        used = [name for entry in program.traced.values() for name in entry.imported.importer.used_weights]
        return ReadModel(program.entries, used, partial(CallCheck, program=program, module=module))

    def generating(self) -> ReadModel:
        source = self._source
        if not hasattr(source.module, "generation_config"):
            raise GgmlNdError(
                "--generate needs a model of transformers that generates, such as hf:distilbert/distilgpt2"
            )
        from ggml_nd.tools.port import generating, vocabulary  # they import transformers

        has_encoder = source.module.config.is_encoder_decoder
        first = source.module.main_input_name if has_encoder else "input_ids"
        given = source.example if has_encoder and source.example and source.example.tensors else None
        given = given and Example((), dict(zip([first], given.arguments)) | given.keywords)
        source = source._replace(example=given, first_input=first)
        shapes = self._shapes or ([] if given else examples.usual_shapes(source, "1"))
        example, declared = examples.described(source, shapes, self._sizes)
        tokenizer = tokenizer_of(source)
        found = self._with_entries(*generating.generating(source.module, tokenizer, example, declared))
        keys = vocabulary.vocabulary_keys(
            source.module, tokenizer, generating.start_token(source.module) if has_encoder else None
        )
        return ReadModel(
            replace(generating.in_pieces(found.entries), keys=keys),
            found.used_weights,
            partial(found.check_of, gives_logits=True),
        )

    def as_given(self) -> ReadModel:
        source = self._source
        if source.calls:
            if self._shapes or self._sizes:
                raise GgmlNdError("a list of calls has its shapes already; open more with each call's dynamic_shapes")
            return self._with_entries(source.module, source.calls, {})
        if source.exported is None:
            example, declared = examples.described(source, self._shapes, self._sizes)
        elif self._shapes or self._sizes or source.example is None:
            raise GgmlNdError(
                "a .pt2 file must hold its example, and has its shapes already; export it again to change them"
            )
        else:
            example, declared = source.example, {}
        example, model = example.copy(), source.exported.module() if source.module is None else source.module

        def expected(inputs: Example) -> list[Array]:
            shapes = [tuple(x.shape) for x in inputs.tensors]
            with left_as_found(model), blaming(f"the model, on inputs of shape {shapes},"):
                return inputs.results_of(model)

        if source.module is not None and not is_stateless(model, example):
            return self._with_entries(
                model, [Call(FORWARD, example.arguments or example.keywords)], {FORWARD: declared}
            )
        results = expected(example)
        self._progress("exporting it with torch.export")
        exported = source.exported or exporting.exported_as_declared(model, example, declared)
        self._progress("reading its graph")
        imported = exporting.imported(exported, self._ctx, declared, source.ops, source.module, example)
        check_of = partial(Check, imported=imported, example=example, expected=expected, results=results)
        return ReadModel(imported.program._entries, imported.importer.used_weights, check_of)
