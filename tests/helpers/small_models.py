"""A language model written with the lazy tensor, to be saved as a port."""

import numpy as np

import ggml_nd as nd
import ggml_nd.functional as F

IDS = np.arange(15, dtype="i4").reshape(3, 5) * 2


def weights_of(ctx, seed=0):
    generator = np.random.default_rng(seed)
    return lambda name, *shape: ctx.tensor(generator.normal(0, shape[-1] ** -0.5, shape).astype("f4"), name=name)


def language_model(depth=3, width=32):
    ctx = nd.Context()
    weight, ids = weights_of(ctx), ctx.input("batch,seq", "i32", name="ids")
    x = F.embedding(ids, table := weight("embed.weight", 40, width))
    for at in range(depth):
        with ctx.scope(f"blocks.{at}"):
            with ctx.scope("up"):
                y = F.linear(x, weight(f"blocks.{at}.up.weight", 48, width), weight(f"blocks.{at}.up.bias", 48))
            x = x + F.linear(F.silu(y), weight(f"blocks.{at}.down", width, 48))
    with ctx.scope("head"):
        return ctx.compile(ids, F.linear(x, table))
