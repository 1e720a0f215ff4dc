"""nn.LSTM and nn.GRU at an open length. Export would unroll their steps, so it is shown one op for each loop."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.nn import functional as F

from ggml_nd.compiler.ir import ops
from ggml_nd.frontends.torch.aten import handles
from ggml_nd.tensor import Tensor
from ggml_nd.tensor.operands import floats, result


def _lstm_steps(gates: Any, weight: Any, h: Any, c: Any) -> Any:
    found = []
    for step in gates:
        i, f, g, o = (step + h @ weight.T).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        found.append(h := o.sigmoid() * c.tanh())
    return torch.stack([*found, c])


def _gru_steps(gates: Any, weight: Any, h: Any, bias: Any) -> Any:
    found = []
    for step in gates:
        (r, z, n), (own_r, own_z, own_n) = step.chunk(3, -1), (h @ weight.T + bias).chunk(3, -1)
        n = (n + (r + own_r).sigmoid() * own_n).tanh()
        found.append(h := n + (z + own_z).sigmoid() * (h - n))
    return torch.stack(found)


def _steps(name: str, gates: Tensor, *others: Tensor) -> Tensor:
    return result(gates, ops.recurrence(name, *map(floats, (gates, *others))))


def _define(name: str, function: Any, extra_rows: int) -> None:
    torch.library.define(f"ggml_nd::{name}", "(Tensor gates, Tensor weight, Tensor h, Tensor other) -> Tensor")
    torch.library.impl(f"ggml_nd::{name}", "default", function)
    torch.library.register_fake(
        f"ggml_nd::{name}", lambda gates, _, h, __: h.new_empty(gates.shape[0] + extra_rows, *h.shape)
    )
    handles(f"ggml_nd.{name}")(partial(_steps, name))


_define("lstm_steps", _lstm_steps, 1)
_define("gru_steps", _gru_steps, 0)


def _direction(x: Any, starts: Sequence[Any], weights: Sequence[Any], is_backward: bool) -> tuple[Any, list[Any]]:
    """One layer in one direction: its outputs, and its last state."""
    (of_input, of_hidden, *biases), x = weights, x.flip(0) if is_backward else x
    if len(starts) == 2:
        gates = F.linear(x, of_input, biases[0] + biases[1] if biases else None)
        found = torch.ops.ggml_nd.lstm_steps(gates, of_hidden, *starts)
        found, lasts = found[:-1], [found[-2], found[-1]]
    else:
        bias = biases[1] if biases else of_hidden.new_zeros(len(of_hidden))
        found = torch.ops.ggml_nd.gru_steps(F.linear(x, of_input, *biases[:1]), of_hidden, *starts, bias)
        lasts = [found[-1]]
    return found.flip(0) if is_backward else found, lasts


def _looped(stock: Any, x: Any, *arguments: Any) -> Any:
    """Stands for torch.lstm and torch.gru. Packed sequences, projections and fixed lengths are left to those."""
    if not isinstance(arguments[2], bool):
        return stock(x, *arguments)
    start, weights, has_biases, n_layers, dropout, is_training, is_both_ways, is_batch_first = arguments
    n_ways, count, length = 1 + is_both_ways, 2 + 2 * has_biases, x.shape[int(is_batch_first)]
    if not isinstance(length, torch.SymInt) or len(weights) != count * n_ways * n_layers or (dropout and is_training):
        return stock(x, *arguments)
    x, starts, lasts = (
        x.transpose(0, 1) if is_batch_first else x,
        [start] if torch.is_tensor(start) else start,
        list[Any](),
    )
    for layer in range(n_layers):
        places = range(layer * n_ways, (layer + 1) * n_ways)
        ways = [
            _direction(x, [s[at] for s in starts], weights[at * count : (at + 1) * count], at != places[0])
            for at in places
        ]
        x, lasts = torch.cat([found for found, _ in ways], -1), [*lasts, *(own for _, own in ways)]
    return x.transpose(0, 1) if is_batch_first else x, *(torch.stack(part) for part in zip(*lasts))


@contextlib.contextmanager
def with_recurrent_loops() -> Iterator[None]:
    looped = {name: partial(_looped, getattr(torch._VF, name)) for name in ("lstm", "gru")}
    with mock.patch.dict(vars(torch._VF), looped):
        yield
