"""A model's file, with the constructs that real ones have. The tests both read it and run it."""

# ruff: noqa: RUF059
import logging
import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import _assert, nn

logger = logging.getLogger(__name__)
HEADS = 3


def patchify(x, p):
    if p == 1:
        return x
    if x.dim() != 5:
        raise ValueError(f"expected 5 axes, not {x.shape}")
    b, c, t, h, w = x.shape
    if h % p != 0 or w % p != 0:
        message = f"{h} and {w} must be multiples of {p}"
        raise ValueError(message)
    return x.view(b, c, t, h // p, p, w // p, p).permute(0, 1, 6, 4, 2, 3, 5).reshape(b, -1, t, h // p, w // p)


def _swapped(x, first=1, second=2):
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return x.permute(order)


def split_heads(x: torch.Tensor):
    b, n, c = x.shape
    _assert(c % HEADS == 0, "heads")
    assert x.is_floating_point() and n > 1
    return _swapped(x.unflatten(-1, (HEADS, -1)))


def upright(x, limit: int):
    b, h, w = x.shape
    if limit not in (2, 4):
        raise ValueError
    if w > h and w > limit:
        logger.warning("turning %s", x.shape)
        x = x.transpose(1, 2)
    elif h % 2:
        x = x[:, 1:]
    elif h == 4:
        return x[..., :limit]
    return x.flatten(0, 1)


def to_tokens(x, channels_last=False, dim=1, order=None):
    b, c, n = x.shape
    if order is not None:
        x = x.permute(order)
    return x if channels_last else x.movedim(dim, -1)


def choose(x, flip):
    return x.permute(1, 0) if flip else x.permute(0, 1)


def scaled(x, ratio: float):
    b, n = x.shape
    return x.reshape(b * int(1 / ratio), int(n * ratio)).t()


def unknown_call(x):
    return torch.fft.rfft(x.mystery(), n=math.tau)


class Base(nn.Module):
    @property
    def area(self):
        return self.size * self.size

    @staticmethod
    def grid(x, size):
        return rearrange(x, "b (h p) (w q) -> b (h w) p q", p=size, q=size)

    def forward(self, x):
        return x.permute(1, 0)


class Windows(Base):
    def __init__(self, size):
        super().__init__()
        self.size, self.norm = size, nn.Identity()

    @torch.no_grad()
    def partition(self, x):
        """Into windows."""
        windows = self.grid(x, self.size)
        return windows.reshape(-1, self.area)

    def forward(self, x):
        b, h, w = x.shape  # first line
        if self.size > 1:
            x = x.reshape(b, h // self.size, self.size, w)
            x = x.transpose(1, 2)  # last line
        x = self.norm(x)
        return F.relu(x)
