"""The model that tests/c/hand_port.c computes."""

import torch
from torch import nn
from torch.nn import functional as F


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(64, 64) for _ in range(4))

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (4, 16)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        x = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(x.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(64), Attention(), nn.LayerNorm(64)
        self.up, self.act, self.down = nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.down(self.act(self.up(self.norm2(x))))


class Restorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Conv2d(3, 64, 3, 2, 1), nn.Linear(64, 4)
        self.blocks = nn.Sequential(*(Block() for _ in range(3)))

    def forward(self, image):
        x = self.head(self.blocks(self.embed(image).flatten(2).transpose(1, 2)))
        return x.view(-1, 3, 4, 2, 2).permute(0, 1, 3, 2, 4).reshape(-1, 6, 8)


def restorer():
    torch.manual_seed(1)
    model = Restorer()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape)
    return model, torch.randn(2, 3, 6, 8)
