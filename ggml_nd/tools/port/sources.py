"""The model that `ggml-nd port` is given: a function in a file, an exported program, or a name on a hub."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.arguments import Example, example_of
from ggml_nd.frontends.torch.aten import Handler
from ggml_nd.frontends.torch.call import Call, calls_in
from ggml_nd.frontends.torch.module_paths import blaming


class ModelSource(NamedTuple):
    module: Any = None
    example: Example | None = None
    exported: Any = None
    ops: Mapping[str, Handler] = {}
    first_input: str = ""  # of a model from a hub, which has no example
    keywords: Mapping[str, Any] = {}  # that such a model is always called with
    missing: frozenset[str] = frozenset()  # the weights that its checkpoint lacks, which have random values
    calls: Sequence[Call] = ()  # in the place of an example, for a module with entries
    checkpoint: str = ""  # the name under which transformers has it
    text: str = ""  # as the user wrote it


def allow_torchvision() -> None:
    """PyPI's does not import beside a CPU-only torch, for want of two ops, and takes timm and transformers with it."""
    try:
        importlib.import_module("torchvision")
    except ImportError:
        pass
    except RuntimeError as error:
        if "torchvision::nms" not in str(error):
            raise
        for op in ("nms", "qnms"):
            torch.library.define(f"torchvision::{op}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
        for name in [name for name in sys.modules if name.startswith("torchvision")]:
            del sys.modules[name]


def package(name: str, distribution: str = "") -> Any:
    if importlib.util.find_spec(name) is None:
        raise GgmlNdError(f"this needs the package {name}: pip install {distribution or name}")
    allow_torchvision()
    return importlib.import_module(name)


def _in_f32(example: Example) -> Example:
    return example.with_tensors([x.cpu().float() if x.is_floating_point() else x.cpu() for x in example.tensors])


def _call_in_f32(call: Call) -> Call:
    arguments, keywords = _in_f32(example_of(call.inputs))
    return replace(call, inputs=arguments or keywords)


def _from_file(path: Path, name: str) -> ModelSource:
    if not path.is_file():
        raise GgmlNdError(f"there is no file {path}")
    spec = importlib.util.spec_from_file_location(path.stem if path.stem not in sys.modules else "_ported", path)
    assert spec is not None and spec.loader is not None
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))  # as Python does for a script
    if re.search(r"\b(transformers|timm|diffusers)\b", path.read_text(errors="replace")):
        allow_torchvision()
    with blaming(f"running {path}"):
        spec.loader.exec_module(script)
    if not callable(function := getattr(script, name, None)):
        own = [
            key for key, value in vars(script).items() if inspect.isfunction(value) and value.__module__ == spec.name
        ]
        raise GgmlNdError(f"write {path}:FUNCTION, with one of its functions: {', '.join(own) or 'it has none'}")
    with blaming(f"{name}()"):
        found = function()
    if not isinstance(found, tuple | list) or len(found) != 2 or not isinstance(found[0], torch.nn.Module):
        raise GgmlNdError(f"{name}() must return a torch.nn.Module and its example inputs, or a list of nd.Call")
    # A port computes in f32, and is compared with the model in f32.
    source = ModelSource(found[0].cpu().float().eval(), ops=getattr(script, "OPS", {}))
    if calls := calls_in(found[1]):
        return source._replace(calls=[_call_in_f32(call) for call in calls])
    return source._replace(example=_in_f32(example_of(found[1])))


def _from_hub(name: str) -> ModelSource:
    """With the head that the checkpoint has. `NAME:encoder` is one of its modules."""
    name, _, part = name.rpartition(":") if ":" in name[2:] else (name, "", "")
    transformers = package("transformers")
    with blaming(f"loading {name}"):
        config = transformers.AutoConfig.from_pretrained(name)
        if (kind := getattr(transformers, (config.architectures or ["AutoModel"])[0], None)) is None:
            raise GgmlNdError(
                f"{name} is a {config.architectures[0]}, and transformers has no such class; "
                "load it in a function of your own, and port FILE.py:FUNCTION"
            )
        model, report = kind.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    tensors = model.eval().state_dict(keep_vars=True)
    random = {id(tensors[key]) for key in report["missing_keys"] if key in tensors}
    if part:
        found = [x for path, x in model.named_modules() if path == part or path.endswith(f".{part}")]
        if not found:
            raise GgmlNdError(f"{name} has no module {part}")
        model = found[0]
    missing = frozenset(key for key, tensor in model.state_dict(keep_vars=True).items() if id(tensor) in random)
    parameters = inspect.signature(model.forward).parameters
    takes_cache = "use_cache" in parameters or (hasattr(config, "use_cache") and hasattr(model, "generate"))
    first = getattr(model, "main_input_name", "")
    first = first if first in parameters else next(iter(parameters))
    keywords = {"use_cache": False} if takes_cache else {}
    return ModelSource(model, first_input=first, keywords=keywords, missing=missing, checkpoint=name)


def tokenizer_named(name: str) -> Any:
    """None if the model comes without one. transformers then makes up a tokenizer that has only special tokens."""
    if not name:
        return None
    with contextlib.suppress(Exception):
        found = package("transformers").AutoTokenizer.from_pretrained(name)
        return found if len(found.get_vocab()) > len(found.added_tokens_decoder) + 1 else None
    return None


def loaded(text: str) -> ModelSource:
    torch.manual_seed(0)  # so that each command draws the same weights and examples
    return _loaded(text.strip())._replace(text=text.strip())


def _loaded(text: str) -> ModelSource:
    kind, _, name = text.partition(":")
    if kind.lower() == "hf":
        return _from_hub(name.strip())
    if kind.lower() == "timm":
        with blaming(f"loading {text}"):
            model = package("timm").create_model(name.strip().removeprefix("timm/"), pretrained=True).eval()
        return ModelSource(model, first_input=next(iter(inspect.signature(model.forward).parameters)))
    if text.endswith(".pt2"):
        if not Path(text).is_file():
            raise GgmlNdError(f"there is no file {text}")
        with blaming(f"reading {text}"):
            exported = torch.export.load(text)
        return ModelSource(None, Example(*exported.example_inputs) if exported.example_inputs else None, exported)
    path, _, name = (text, "", "") if text.endswith(".py") else text.rpartition(":")
    if not path.rstrip(":").endswith(".py"):
        raise GgmlNdError(f"{text!r} is none of FILE.py:FUNCTION, FILE.pt2, hf:NAME and timm:NAME")
    return _from_file(Path(path.rstrip(":")), name.removesuffix("()"))
