"""Lines as users paste them, and the plan of one."""

import ggml_nd as nd
from ggml_nd.patterns.sizes import parse_shape
from ggml_nd.planner.options import Options
from ggml_nd.planner.rewrite import lower
from ggml_nd.shapes.dtypes import F32
from ggml_nd.tools.specs import from_spec

NUMPY_LINES = [
    "x.reshape(B, C, H // r, r, W // r, r).transpose(0, 1, 3, 5, 2, 4).reshape(B, C * r**2, H // r, -1)",
    "np.transpose(np.reshape(x, (x.shape[0], 3, 4, -1)), axes=(3, 0, 2, 1))",
    "np.moveaxis(np.swapaxes(x, 1, -1), 0, 2).T",
    "np.ascontiguousarray(x.transpose((0, 2, 3, 1))).reshape(x.shape[:1] + (-1,))",
    "np.einsum('bchw->wbhc', x)",
    "np.einsum('...hw -> ...wh', x)",
    "np.repeat(np.tile(x[:, 1:7:2, None, ..., -1], (2, 1)), r, axis=1)",
    "np.broadcast_to(np.expand_dims(x, 2), (B, C, 3, H, W))",
    "np.split(x, 3, axis=1)[1].squeeze()",
    "rearrange(x, 'b (c p) h w -> b c (h p) w', p=r)",
    "einops.repeat(x, 'b c h w -> b (c n) 2 w h', n=r + 1)",
    "x.reshape(*x.shape[:-2], H * W)[:, :, 1:].swapaxes(1, 2)",
    "x.transpose(0, 1, 3, 2).reshape(B, C, H, W).transpose(0, 1, 3, 2)",
]
TORCH_LINES = [
    "x.view(x.size(0), -1, x.size(-1)).transpose(1, 2).contiguous()",
    "torch.permute(torch.reshape(x, (B, r, C // r, H, W)), dims=(0, 2, 1, 3, 4)).flatten(1, 2)",
    "F.pixel_shuffle(x, r)",
    "torch.nn.functional.pixel_unshuffle(x, downscale_factor=r)",
    "nn.PixelShuffle(2)(x)",
    "x.flatten(start_dim=2).unflatten(1, (r, -1)).movedim(1, -1).unsqueeze(0).squeeze(0).mT",
    "torch.einsum('nchw->nhwc', x).clone()",
    "x[:, :, None].expand(-1, -1, r, -1, -1).reshape(B, -1, H, W).repeat(1, 1, 2, 1)",
    "x.chunk(3, dim=1)[2].repeat_interleave(r, dim=-1).narrow(2, 1, 2).select(0, 1)",
    "x.split([4, 8], 1)[1].unbind(1)[1].permute(2, 0, 1)",
]


def plan_of(text, shape=None, **sizes):
    return nd.Plan(lower(from_spec(text, shape and parse_shape(shape), sizes), F32, Options()))
