"""PyTorch's own samples for each operation, run on ours. As a script it prints the counts."""

import collections
import math
import operator
import random
import sys
import warnings

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db

import ggml_nd as nd
import ggml_nd.functional as F

METHODS = {
    "__getitem__": operator.getitem,
    "__rpow__": lambda a, b: b**a,
    "einsum": lambda operands, equation: nd.einsum(equation, operands),
    "embedding": lambda weight, index, **keywords: F.embedding(index, weight, **keywords),
    "where": lambda a, condition, b: nd.where(condition, a, b),
}
# These samples are random by design, or are meant for other functions of the same name.
SKIPPED = {"nn.functional.dropout", "norm.nuc"}


def ours_for(info):
    name = info.name.removeprefix("nn.functional.")
    if {info.name, f"{info.name}.{info.variant_test_name}"} & SKIPPED:
        return None
    if name != info.name:
        return METHODS.get(name) or getattr(F, name, None)
    return METHODS.get(name) or (getattr(nd, name) if name in nd.tensor.__all__ else None)


OPERATIONS = [info for info in op_db if ours_for(info) and torch.float32 in info.supported_dtypes("cpu")]


def label(info):
    return f"{info.name}.{info.variant_test_name}".rstrip(".").removeprefix("nn.functional.")


def converted(item, ctx):
    if isinstance(item, torch.Tensor):
        return ctx.tensor(item.detach().numpy())
    if isinstance(item, list | tuple) and not isinstance(item, torch.Size):
        return type(item)(converted(part, ctx) for part in item)
    return item


def outcomes(info, most=math.inf, **options):
    """For each sample with elements: "right", "refused" or "wrong", and what was seen. `most` thins them out."""
    torch.manual_seed(0)
    samples = list(info.sample_inputs("cpu", torch.float32))
    for sample in random.Random(0).sample(samples, min(len(samples), most)):
        with nd.Context(**options) as ctx, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            arguments = converted([sample.input, *sample.args], ctx)
            keywords = {name: converted(item, ctx) for name, item in sample.kwargs.items() if name != "device"}
            expected = info.op(sample.input, *sample.args, **sample.kwargs)
            expected = list(expected) if isinstance(expected, tuple) else [expected]
            try:
                found = ours_for(info)(*arguments, **keywords)
                found = [x.numpy() for x in (found if isinstance(found, tuple) else [found])]
            except nd.GgmlNdError as error:
                if expected[0].numel():
                    yield "refused", str(error)
                continue
        is_right = len(found) == len(expected) and all(
            (a.shape, a.dtype) == (b.shape, b.dtype)
            and np.allclose(a, b, rtol=1e-4, atol=1e-4 * scale(b), equal_nan=True)
            for a, b in zip(found, (x.numpy() for x in expected))
        )
        if not is_right or expected[0].numel():
            yield "right" if is_right else "wrong", "" if is_right else sample.summary()


def scale(expected):
    """A sum of large terms may cancel, so the tolerance follows the largest result."""
    return max(1, np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0) / 10)


if __name__ == "__main__":
    torch.set_num_threads(1)
    total = collections.Counter()
    for info in (info for info in OPERATIONS if not sys.argv[1:] or label(info) in sys.argv[1:]):
        try:
            seen = list(outcomes(info))
        except Exception as error:
            print(label(info), "CRASH", repr(error)[:200])
            continue
        counts = collections.Counter(outcome for outcome, _ in seen)
        total += counts
        if set(counts) != {"right"}:
            print(
                label(info),
                dict(counts),
                *{outcome: text[:260] for outcome, text in seen if text}.values(),
                sep="\n    ",
            )
    print(f"{len(OPERATIONS)} operations:", dict(total))
