"""Runs a model in PyTorch along a recorded run, op by op.

Each result that the run holds, and that is right, is replaced by the run's own. So an op is judged on the operands that
the port gave it, and errors do not add up.
"""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from ggml_nd.frontends.torch.arguments import Example, as_numpy, tensors_in
from ggml_nd.frontends.torch.module_paths import is_the_models
from ggml_nd.frontends.torch.noise import DRAWS, FixedNoise
from ggml_nd.tools.diff.matching import Expectation, Matcher, relative_error
from ggml_nd.tools.diff.shadows import Shadows, is_rounded
from ggml_nd.tools.diff.steps import NodeMatch, OpStep, SourceSite, is_within

_PRODUCT = re.compile(
    r"(?!upsample).*(linear|matmul|conv(\d|o|_t)|einsum|attention|tensordot|lstm|gru|rnn_|stft|fft)|_?(add|badd|grouped_)?b?m[mv]$"
)
_SHUFFLING = {"pixel_shuffle", "pixel_unshuffle", "channel_shuffle"}
_COPYING = {"clone", "contiguous", "reshape", "reshape_as", "flatten", "to", "_to_copy", "type_as", *_SHUFFLING}
_TRANSPOSING = {"permute", "transpose", "t", "movedim", "swapaxes", *_SHUFFLING}


class KeptCall(NamedTuple):
    """A step's call and result, for finding the cause of a fault."""

    function: Callable[..., Any]
    arguments: Example
    sources: list[OpStep | None]  # for each tensor among the arguments
    expected: Expectation


class Follower(TorchDispatchMode):  # type: ignore[misc]
    """`earlier` has the steps of a run before this one, whose findings are reused, and `keeps` those to keep whole."""

    supports_higher_order_operators = True

    def __init__(
        self, module: Any, matcher: Matcher, earlier: Sequence[OpStep] = (), keeps: Collection[int] = ()
    ) -> None:
        super().__init__()
        self.steps, self.kept = list[OpStep](), dict[int, KeptCall]()
        self._module, self._matcher, self._earlier, self._keeps = module, matcher, earlier, keeps
        self._paths = {id(part): path for path, part in module.named_modules()}
        self._stack, self._call = [module], -1
        self._shadows, self._moves = Shadows(), WeakIdKeyDictionary()
        self._makers: dict[Any, OpStep | None] = {}  # by storage; an input has None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def _site(self) -> SourceSite:
        """The line is the innermost of the model's own, or if it has none that of PyTorch's module."""
        frames = (frame for frame, _ in traceback.walk_stack(None))
        inside = list(takewhile(lambda frame: frame.f_code is not Follower.follow.__code__, frames))
        own = (x for x in inside if is_the_models(x.f_code.co_filename))
        frame = next(own, None) or next((x for x in inside if x.f_code.co_name == "forward"), None)
        module, place = self._stack[-1], (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)
        return SourceSite(self._paths[id(module)], type(module).__name__, *place)

    @contextlib.contextmanager
    def _watching_modules(self) -> Iterator[None]:
        def enter(module: Any, _: Any) -> None:
            self._stack.append(module)

        def leave(module: Any, _: Any, result: Any) -> None:
            step = next((self._makers.get(_storage(x)) for x in tensors_in(result)), None)
            if step and step.call == self._call and is_within(step.site.path, self._paths[id(module)]):
                step.result_of.append(self._site())
            self._stack.pop()

        with contextlib.ExitStack() as hooks:
            for part in self._module.modules():
                hooks.enter_context(part.register_forward_pre_hook(enter))
                hooks.enter_context(part.register_forward_hook(leave))
            hooks.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)  # it would run a whole layer as one op
            yield

    def follow(self, function: Callable[..., Any], inputs: Example) -> None:
        """Makes one call. Inference mode keeps ops such as `linear` whole, with their true shapes."""
        self._call += 1
        self._matcher.start_call(self.steps)
        with torch.inference_mode():
            inputs = inputs.copy()
            self._makers |= dict.fromkeys(map(_storage, inputs.tensors))
            with self._watching_modules(), self:
                outputs = tensors_in(function(*inputs.arguments, **inputs.keywords))
            for output in (x for x in outputs if x.numel() and not x.is_complex()):
                self._add_output(output)

    def _add_output(self, output: Any) -> None:
        """An output is a step of its own, since its last slices and moves count too."""
        maker = self._makers.get(_storage(output))
        site = self._moves.get(output) or (maker.site if maker else SourceSite("", type(self._module).__name__, "", 0))
        step = self._new_step("output", site, output, [output], is_output=True)
        self._settle(step, output, lambda x: x, Example((output,), {}))

    def _new_step(self, op: str, site: SourceSite, result: Any, operands: Sequence[Any], **traits: bool) -> OpStep:
        known = [self._makers[key] for key in map(_storage, operands) if key in self._makers]
        parents = list(dict.fromkeys(filter(None, known)))
        reads_input = any(x is None or x.reads_input for x in known)
        moved_at = next(filter(None, map(self._moves.get, operands)), None)
        shape = tuple(result.shape)
        self.steps.append(OpStep(len(self.steps), self._call, op, site, shape, parents, reads_input, **traits))  # type: ignore[arg-type]
        self.steps[-1].moved_at = moved_at
        return self.steps[-1]

    def _is_weight(self, x: Any) -> bool:
        maker = self._makers.get(key := _storage(x))
        return key not in self._makers or (maker is not None and not maker.reads_input)

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        call, name = Example(tuple(arguments), keywords or {}), getattr(op, "overloadpacket", op).__name__
        operands, schema, is_product = call.tensors, getattr(op, "_schema", None), bool(_PRODUCT.match(name))
        values = dict(zip((x.name for x in schema.arguments), arguments)) | call.keywords if schema else {}
        written = tensors_in([values.get(x.name) for x in schema.arguments if x.is_write]) if schema else []
        for x in written:
            self._shadows.start(x)
        original = call.copy() if written and len(self.steps) in self._keeps else call
        with FixedNoise() if name in DRAWS else contextlib.nullcontext():
            result = op(*arguments, **call.keywords)
        results, storages = tensors_in(result), set(map(_storage, operands))
        is_view = not written and all(_storage(x) in storages for x in results)
        has_shadows = is_product or any(x in self._shadows for x in operands)
        if has_shadows and any(map(is_rounded, results)) and all(map(is_rounded, written)) and name not in DRAWS:
            # A mask, which comes after an attention's three operands, is not rounded.
            noisy = [
                is_product and at < 3 and x.is_floating_point() and not self._is_weight(x)
                for at, x in enumerate(operands)
            ]
            self._shadows.follow(op, call, results, noisy)
        for x in results:
            if not is_view:
                self._shadows.start(x)
            if is_view or (name in _COPYING and x.numel() == operands[0].numel()):
                self._note_move(name, x, operands[0])
            else:
                self._compute(name, x, op, original, operands, is_product)
        return result

    def _note_move(self, name: str, result: Any, source: Any) -> None:
        if (key := _storage(source)) in self._makers:
            self._makers[_storage(result)] = self._makers[key]
            if site := self._site() if name in _TRANSPOSING else self._moves.get(source):
                self._moves[result] = site

    def _compute(
        self, name: str, result: Any, op: Any, call: Example, operands: Sequence[Any], is_product: bool
    ) -> None:
        matrices = (x for x in operands if x.is_floating_point() and x.squeeze().ndim >= 2)
        reads_matrix = any(self._is_weight(x) if is_product else _storage(x) not in self._makers for x in matrices)
        step = self._new_step(name, self._site(), result, operands, is_product=is_product, reads_matrix=reads_matrix)
        if result.is_floating_point() and result.numel():
            self._shadows.round(result, name, reads_matrix and not is_product)
            # Anything could equal a tensor of one value, or what unset memory still holds.
            if "empty" not in name and result.min() != (result.max() if result.numel() > 1 else 0):
                self._settle(step, result, op, call)
        self._makers[_storage(result)] = step

    def _match(self, step: OpStep, expected: Expectation, call: Example) -> NodeMatch | None:
        found = self._matcher.match(step, expected)
        if found and step.is_output and not call.tensors[0].is_floating_point():
            return found._replace(is_right=found.error == 0, allowed=0.0)
        if not found or step.op != "gelu" or found.last_along is not None or step.rounded_after is not None:
            return found
        # ggml's f16 table rounds GELU by as much as its two forms differ. So this tests which form is nearer.
        other = as_numpy(
            F.gelu(call.tensors[0], approximate="none" if call.keywords.get("approximate") == "tanh" else "tanh")
        )
        if relative_error(self._matcher.values(found, step.shape), other) >= 0.99 * found.error:
            return found
        rival = self._matcher.match(step, expected._replace(values=other))
        if rival and rival.is_right and self._matcher.is_coarse:
            return rival._replace(remark="it has the other form of GELU, which the run's rounding outweighs")
        return found._replace(is_right=False, allowed=0.0)

    def _settle(self, step: OpStep, result: Any, op: Any, call: Example) -> None:
        """Looks for the result in the run, and goes on from the run's values if they are right."""
        step.is_sought = True
        expected, (pure, *noisy) = self._shadows.expectation(result), self._shadows.of(result)
        if step.number in self._keeps:
            sources = [self._makers.get(_storage(x)) for x in call.tensors]
            self.kept[step.number] = KeptCall(op, call.copy(), sources, expected)
        step.found = self._earlier[step.number].found if self._earlier else self._match(step, expected, call)
        if step.found is None:
            return
        found, part = self._matcher.values(step.found, expected.values.shape), step.found.part
        step.total_error = relative_error(found, np.atleast_1d(as_numpy(pure).astype(np.float32))[part])
        if step.found.is_right:
            self._matcher.claim(step.found.node)
            for x in () if step.is_output else (result, *noisy):
                x[part] = torch.from_numpy(found).reshape(x[part].shape)


def _storage(x: Any) -> Any:
    return StorageWeakRef(x.untyped_storage())
