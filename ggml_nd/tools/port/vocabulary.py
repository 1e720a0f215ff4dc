"""A tokenizer's vocabulary and special tokens under llama.cpp's keys, from which the runner spells a token."""

from __future__ import annotations

import json
import re
from typing import Any

from gguf.constants import Keys, TokenType

from ggml_nd.runtime.saved_port import ARCHITECTURE

_SPACE = "\u2581"  # SentencePiece's mark for a space


def _steps(decoder: Any) -> list[dict[str, Any]]:
    return (
        []
        if not decoder
        else [step for x in decoder["decoders"] for step in _steps(x)]
        if "decoders" in decoder
        else [decoder]
    )


def _end_tokens(model: Any, tokenizer: Any) -> list[int]:
    given = (getattr(x, "eos_token_id", None) for x in (model.generation_config, model.config, tokenizer))
    found: Any = next((tokens for tokens in given if tokens is not None), [])
    return [found] if isinstance(found, int) else list(found)


def _spelling(tokenizer: Any, size: int) -> dict[str, Any]:
    """Nothing for a tokenizer whose tokens are spelled in another way than GPT-2's, SentencePiece's or WordPiece's."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    about = json.loads(backend.to_str()) if backend else {"decoder": None, "model": {}}
    steps, texts = (
        {step["type"]: step for step in _steps(about["decoder"])},
        {n: x for x, n in tokenizer.get_vocab().items()},
    )
    has_spaces = "Metaspace" in steps or steps.get("Replace", {}).get("pattern") == {"String": _SPACE}
    has_spaces = has_spaces or (not backend and any(text.startswith(_SPACE) for text in texts.values()))
    if "ByteLevel" in steps and not has_spaces:
        kind = "gpt2"
    elif has_spaces or "WordPiece" in steps:
        kind = "bert" if "WordPiece" in steps else "t5" if about["model"].get("type") == "Unigram" else "llama"
    else:
        return {}
    added, special = tokenizer.added_tokens_decoder, set(tokenizer.all_special_ids)
    tokens, types = [], []
    for number in range(max(size, max(texts) + 1)):
        text, own = texts.get(number), TokenType.NORMAL
        if text is None:
            text, own = f"[PAD{number}]", TokenType.UNUSED
        elif number in special or (number in added and (added[number].special or re.fullmatch(r"<\|.*\|>", text))):
            own = TokenType.CONTROL
        elif kind != "gpt2" and re.fullmatch(r"<0x[0-9A-F]{2}>", text):
            own = TokenType.BYTE
        elif number in added:
            own = TokenType.USER_DEFINED
        elif kind == "bert":
            text = text.removeprefix("##") if text.startswith("##") else _SPACE + text
        tokens.append(text)
        types.append(int(own))
    keeps_first_space = steps.get("Metaspace", {}).get("prepend_scheme") == "never" or (
        "Replace" in steps and "Strip" not in steps
    )
    found = {Keys.Tokenizer.MODEL: kind, Keys.Tokenizer.LIST: tokens, Keys.Tokenizer.TOKEN_TYPE: types}
    if kind == "gpt2" and (merges := about["model"].get("merges")):
        found[Keys.Tokenizer.MERGES] = [x if isinstance(x, str) else " ".join(x) for x in merges]
    return found | {Keys.Tokenizer.ADD_PREFIX: kind != "gpt2" and not keeps_first_space}


def vocabulary_keys(model: Any, tokenizer: Any, start: int | None) -> dict[str, Any]:
    """`start` is the token that an encoder's decoder is fed first. Without a tokenizer, no token is spelled."""
    ends = _end_tokens(model, tokenizer)
    special = {
        Keys.Tokenizer.BOS_ID: getattr(tokenizer or model.generation_config, "bos_token_id", None),
        Keys.Tokenizer.EOS_ID: next(iter(ends), None),
        Keys.Tokenizer.PAD_ID: getattr(tokenizer or model.generation_config, "pad_token_id", None),
        Keys.Tokenizer.UNK_ID: getattr(tokenizer, "unk_token_id", None),
        Keys.LLM.DECODER_START_TOKEN_ID.format(arch=ARCHITECTURE): start,
    }
    found: dict[str, Any] = {key: token for key, token in special.items() if isinstance(token, int) and token >= 0}
    found |= {"ggml_nd.port.end_tokens": ends} if ends else {}
    return found | (_spelling(tokenizer, model.config.get_text_config(decoder=True).vocab_size) if tokenizer else {})
