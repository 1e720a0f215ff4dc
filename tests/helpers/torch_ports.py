"""Small PyTorch modules as compiled ports, run beside PyTorch."""

import copy

import numpy as np
import ports
import torch

import ggml_nd as nd
from ggml_nd.frontends.torch.arguments import as_numpy, tensors_in
from ggml_nd.frontends.torch.comparing import error_of


class Net(torch.nn.Module):
    """`function` takes the module and the inputs. A tensor among the members becomes a parameter."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, torch.nn.Parameter(member) if torch.is_tensor(member) else member)
        self.eval().requires_grad_(False)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def program_of(module, example, open_axes=None, **options):
    """`open_axes` has, for each input, the axes that stay open."""
    axes = open_axes and (tuple(dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in open_axes),)
    return nd.from_torch(module, example, axes, **options)


def results_of(module, inputs):
    return [as_numpy(x) for x in tensors_in(module(*(x.clone() for x in inputs)))]


def assert_right(found, wanted, tolerance=1e-5):
    found = found if isinstance(found, tuple | list) else [found]
    assert error_of(*([np.atleast_1d(x) for x in side] for side in (found, wanted))) <= tolerance, (found, wanted)


class Ported:
    """`is_old` builds on ggml 0.12.0, which has a Vulkan device too."""

    def __init__(self, folder, module, example, open_axes=None, is_old=False, ctx=None, level="-O0", **options):
        self.module, self.folder, self.weights = module, folder / "port", folder / "port" / "model.gguf"
        self.program = program_of(module, example, open_axes, ctx=ctx)
        self.program.save(self.folder, **options)
        self.main = ports.build(self.folder, is_old=is_old, level=level)
        self.source = (self.folder / "model.c").read_text()

    def assert_right(self, *inputs, device="cpu", tolerance=1e-5):
        found = ports.outputs_of(self.main, self.weights, inputs, device)
        assert_right(found, results_of(self.module, inputs), tolerance)

    def refusal(self, *inputs, device="cpu"):
        tensors = {f"input.{at}": ports.as_input(x) for at, x in enumerate(inputs)}
        status, text = ports.attempt(self.main, self.weights, tensors, device)
        assert status == 2 and "aborted" not in text, text
        return text


def wanted_of_calls(module, calls):
    """PyTorch's results for each of the (entry, inputs), on a copy of the module."""
    module = copy.deepcopy(module)
    return [[x.copy() for x in results_of(getattr(module, entry), inputs)] for entry, inputs in calls]


def assert_session_is_right(session, module, calls, tolerance=1e-5):
    for (entry, inputs), wanted in zip(calls, wanted_of_calls(module, calls)):
        found = getattr(session, entry)(*(x.clone() for x in inputs))
        assert_right([] if found is None else found, wanted, tolerance)


def assert_main_is_right(main, folder, module, calls, *words, tolerance=1e-5):
    status, text, found = ports.results_of_calls(main, folder / "model.gguf", calls, *words)
    assert status == 0, text
    for k, wanted in enumerate(wanted_of_calls(module, calls)):
        assert_right([x for name, x in found.items() if name.startswith(f"call.{k}.output")], wanted, tolerance)
