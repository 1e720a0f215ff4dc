"""A model of transformers as a module with the entries `encode` and `decode`, which keeps its own caches."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.fx.experimental.symbolic_shapes import constrain_range, statically_known_true
from torch.nn import functional as F
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.arguments import Example, as_numpy, resized
from ggml_nd.frontends.torch.call import Call
from ggml_nd.frontends.torch.comparing import error_of
from ggml_nd.frontends.torch.inputs import Declared
from ggml_nd.frontends.torch.module_paths import blaming
from ggml_nd.frontends.torch.size_search import LONGEST_TRIED, fits
from ggml_nd.frontends.torch.snapshots import left_as_found
from ggml_nd.runtime.entries import Entries
from ggml_nd.shapes.size import names_in, symbol

_TEXT = "The quick brown fox jumps over the lazy dog, and then"
_COUNT = "n_tokens"
_PIECES = (4, 1, 3)  # the numbers of tokens in the example's calls of decode
_SAME = 1e-3  # a missing past or a wrong position shows far above this, and rounding far below


class _Layer(DynamicLayer):  # type: ignore[misc]
    """A layer's cache that never drops a token and tests no size, so that one graph holds for every length.

    A sliding window stays in the model's mask.
    """

    def __init__(self, keys: Any = None, values: Any = None) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, keys is not None

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        self.keys = keys if self.keys is None else torch.cat([self.keys, keys], -2)
        self.values = values if self.values is None else torch.cat([self.values, values], -2)
        self.is_initialized = True
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return 0 if self.keys is None else self.keys.shape[-2]


def _cache_of(keys: Sequence[Any], values: Sequence[Any]) -> Any:
    cache = DynamicCache()
    cache.layers, cache.layer_class_to_replicate = list(map(_Layer, keys, values)), _Layer
    return cache


def _contents(cache: Any) -> tuple[list[Any], list[Any]]:
    return [layer.keys for layer in cache.layers], [layer.values for layer in cache.layers]


def cache_parameter(model: Any) -> str | None:
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in parameters), None)


def _attention_for_any_length() -> Any:
    """A context in which attention does not ask whether it has one query, which would cost a second export."""
    stock = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def attention(module: Any, query: Any, key: Any, value: Any, mask: Any = None, **settings: Any) -> Any:
        is_causal = getattr(module, "is_causal", True) if settings.get("is_causal") is None else settings["is_causal"]
        mask = settings.pop("attention_mask", mask)
        if (mask is None and is_causal) or any(settings.get(name) is not None for name in ("position_bias", "softcap")):
            return stock(module, query, key, value, mask, **settings)
        scale, is_grouped = settings.get("scaling"), query.shape[1] != key.shape[1]
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=is_grouped).transpose(
            1, 2
        ).contiguous(), None

    return mock.patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping, sdpa=attention)


def _known_maxima() -> Any:
    """A context in which the maximum of two sizes is one of them wherever that is certain, so that slices broadcast."""
    stock = torch.sym_max

    def maximum(a: Any, b: Any) -> Any:
        return a if statically_known_true(a >= b) else b if statically_known_true(b >= a) else stock(a, b)

    return mock.patch.object(torch, "sym_max", maximum)


def _last_position_only(model: Any) -> Any:
    """A context that spares the output layer every token but the last. A hook would put the cut inside its function."""
    if not isinstance(head := model.get_output_embeddings(), torch.nn.Module):
        return contextlib.nullcontext()

    def call(module: Any, x: Any, *others: Any, **keywords: Any) -> Any:
        return torch.nn.Module.__call__(module, x[:, -1:] if module is head and x.ndim == 3 else x, *others, **keywords)

    return mock.patch.object(type(head), "__call__", call)


class Decoder(torch.nn.Module):  # type: ignore[misc]
    """It has the model's own children and weights, which so keep their names."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        self.__dict__.update({name: vars(model)[name] for name in shared}, training=False)
        self._whole, self.keys, self.values = [model], list[Any](), list[Any]()
        config = model.config.get_text_config(decoder=True)
        self.window = next(
            filter(None, (getattr(config, x, 0) for x in ("sliding_window", "attention_chunk_size", "window_size"))), 0
        )

    def _logits(self, **arguments: Any) -> Any:
        with _last_position_only(self._whole[0]):
            return self._whole[0].forward(**arguments, return_dict=True).logits[:, -1]

    def _logits_with(self, cache: Any, **arguments: Any) -> Any:
        with _attention_for_any_length(), _known_maxima():
            return self._logits(**arguments, **{str(cache_parameter(self._whole[0])): cache}, use_cache=True)

    def decode(self, input_ids: Any) -> Any:
        if isinstance(count := input_ids.shape[1], torch.SymInt):
            constrain_range(count, min=1)
        cache = _cache_of(self.keys, self.values)
        logits = self._logits_with(cache, input_ids=input_ids)
        self.keys, self.values = _contents(cache)
        return logits

    def without_cache(self, input_ids: Any) -> Any:
        return self._logits(input_ids=input_ids, use_cache=False)


class EncoderDecoder(Decoder):
    def __init__(self, model: Any, start: int) -> None:
        super().__init__(model)
        self._start = start
        self.memory, self.memory_mask, self.cross_keys, self.cross_values = None, None, list[Any](), list[Any]()

    def _arguments(self, input_ids: Any) -> dict[str, Any]:
        encoded, mask = BaseModelOutput(self.memory), {"attention_mask": self.memory_mask}
        vars(encoded).update(mask)  # an encoder that shortens its input gives the mask with its result
        return {
            "decoder_input_ids": input_ids,
            "encoder_outputs": encoded,
            **({} if self.memory_mask is None else mask),
        }

    def _with_caches(self, input_ids: Any) -> tuple[Any, Any]:
        cache = EncoderDecoderCache(_cache_of(self.keys, self.values), _cache_of([], []))
        cache.cross_attention_cache = _cache_of(self.cross_keys, self.cross_values)
        cache.is_updated = {layer: keys is not None for layer, keys in enumerate(self.cross_keys)}
        return self._logits_with(cache, **self._arguments(input_ids)), cache

    def encode(self, **inputs: Any) -> None:
        """The decoder runs on one token, of which only the cross-attention's keys and values are kept."""
        with _attention_for_any_length():
            result = self._whole[0].get_encoder()(**inputs)
        self.memory, self.memory_mask = result[0], getattr(result, "attention_mask", inputs.get("attention_mask"))
        self.keys, self.values, self.cross_keys, self.cross_values = [], [], [], []
        first = torch.full((self.memory.shape[0], 1), self._start)
        self.cross_keys, self.cross_values = _contents(self._with_caches(first)[1].cross_attention_cache)

    def decode(self, input_ids: Any) -> Any:
        logits, cache = self._with_caches(input_ids)
        self.keys, self.values = _contents(cache.self_attention_cache)
        return logits

    def without_cache(self, input_ids: Any) -> Any:
        return self._logits(**self._arguments(input_ids), use_cache=False)


class Generating(NamedTuple):
    module: Decoder
    calls: list[Call]
    declared: Mapping[str, Declared]


def _cannot_generate(model: Any, reason: str) -> GgmlNdError:
    return GgmlNdError(f"--generate cannot follow the state of {type(model).__name__}: {reason}")


def _require_key_value_cache(model: Any) -> None:
    if not hasattr(model, "generate") or not model.can_generate():
        raise GgmlNdError(
            f"--generate needs a model of transformers that generates, which {type(model).__name__} is not"
        )
    if cache_parameter(model) is None:
        raise _cannot_generate(model, "its forward takes no cache of keys and values")
    with contextlib.suppress(AttributeError, KeyError, TypeError):  # such a model's own call will tell
        kinds = {type(layer).__name__ for layer in DynamicCache(config=model.config).layers}
        if others := sorted(kinds - {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}):
            raise _cannot_generate(model, f"it has layers that keep more than keys and values ({', '.join(others)})")


def _require_whole_past(module: Decoder, calls: Sequence[Call]) -> None:
    """The caches must give what the model gives for the whole sequence, also beyond a window."""
    model, fed = module._whole[0], [call.inputs[0] for call in calls if call.entry == "decode"]
    most = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None) or LONGEST_TRIED
    if isinstance(module.window, int) and 0 < module.window <= min(LONGEST_TRIED, most - sum(_PIECES) - 1):
        fed += [resized(fed[0], (len(fed[0]), module.window)), fed[1]]
    with left_as_found(module), torch.no_grad(), blaming(f"{type(model).__name__}, with a cache of keys and values,"):
        for call in (call for call in calls if call.entry == "encode"):
            module.encode(**call.inputs)
        for count, tokens in enumerate(fed, 1):
            found, wanted = module.decode(tokens), module.without_cache(torch.cat(fed[:count], 1))
            if (error := error_of([as_numpy(found)], [as_numpy(wanted)])) > _SAME:
                raise _cannot_generate(model, f"with its keys and values alone, its logits are off by {error:.1e}")


def in_pieces(entries: Entries) -> Entries:
    """Lets the runner feed `decode` in pieces, if it takes every length up to its limits.

    That pieces give the same as the whole is what `_require_whole_past` has shown.
    """
    decode = entries.named("decode")
    conditions = [condition for condition in decode.origin.conditions if not condition.truth()]
    sizes = dict.fromkeys(entries.state.sizes, 1 << 20) | dict.fromkeys([*entries.state.lengths, _COUNT], 1)
    is_divisible = (
        not entries.state.no_rewind
        and all(c.relation == "<=" for c in conditions)
        and fits([c for c in conditions if _COUNT in names_in([c.right])], sizes)
    )
    divided = replace(decode, transition=decode.transition._replace(is_divisible=is_divisible))
    return replace(entries, graphs=[divided if graph is decode else graph for graph in entries.graphs])


def _tokens(model: Any, tokenizer: Any, start: list[int], batch: int, sample: list[int]) -> Any:
    """A sample or a text for the first item of the batch, if there is a tokenizer, and otherwise random tokens."""
    count, text = sum(_PIECES), tokenizer.encode(_TEXT, add_special_tokens=False) if tokenizer else []
    size = model.config.get_text_config(decoder=True).vocab_size
    tokens, known = torch.randint(size, (batch, count)), [*(sample or start), *(x for x in text if x < size)][:count]
    if isinstance(padding := model.generation_config.pad_token_id, int):  # some models count positions without it
        tokens[tokens == padding] = (padding + 1) % size
    tokens[0, : len(known)], tokens[:, : len(start)] = torch.tensor(known), torch.tensor(start)
    return tokens


def start_token(model: Any) -> int | None:
    """What an encoder's decoder is fed first."""
    settings = (
        getattr(x, name, None)
        for name in ("decoder_start_token_id", "bos_token_id")
        for x in (model.generation_config, model.config)
    )
    return next((token for token in settings if isinstance(token, int)), None)


def generating(model: Any, tokenizer: Any, example: Example, declared: Declared, sample: list[int]) -> Generating:
    """`example` has the encoder's inputs, or else tokens, and gives the batch. `sample` starts the tokens."""
    _require_key_value_cache(model)
    inputs = {name: x for name, x in example.keywords.items() if isinstance(x, torch.Tensor)}
    if any(axis == 0 for _, axis in declared):
        raise GgmlNdError("with --generate, the batch is a number, as in --shape 4,n")
    has_encoder, start = model.config.is_encoder_decoder, start_token(model) or 0
    if not has_encoder and (list(inputs) != ["input_ids"] or inputs["input_ids"].ndim != 2):
        raise GgmlNdError("with --generate, a decoder's only input is input_ids, as in --shape 4,n")
    tokens = _tokens(model, tokenizer, [start] * has_encoder, len(example.tensors[0]), sample)
    calls = [*[Call("encode", inputs)] * has_encoder, *(Call("decode", (x,)) for x in tokens.split(_PIECES, 1))]
    base = EncoderDecoder if has_encoder else Decoder
    named = type(type(model).__name__, (base,), {})  # the port's header names the model's class
    module = named(model, start) if has_encoder else named(model)
    _require_whole_past(module, calls)
    return Generating(module, calls, {"encode": declared, "decode": {(0, 1): symbol(_COUNT)}})
