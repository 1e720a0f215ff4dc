"""Swin Transformer on ggml, written with ggml-nd's lazy tensor.

python scripts/swin.py convert swin.gguf                 # needs huggingface_hub and safetensors
python scripts/swin.py classify swin.gguf photo.jpg      # needs pillow
python scripts/swin.py compare swin.gguf                 # needs torch and transformers
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

import ggml_nd as nd

MODEL = "microsoft/swin-tiny-patch4-window7-224"
CONFIG_KEY = "swin.config"
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TOLERANCE = 1e-3


def partition(x: nd.Tensor, size: int) -> nd.Tensor:
    b, h, w, c = x.shape
    return x.view(b, h // size, size, w // size, size, c).permute(0, 1, 3, 2, 4, 5).reshape(b, -1, size * size, c)


def unpartition(windows: nd.Tensor, size: int, shape: tuple[int, ...]) -> nd.Tensor:
    b, h, w, c = shape
    return windows.view(b, h // size, w // size, size, size, c).permute(0, 1, 3, 2, 4, 5).reshape(shape)


class Swin:
    def __init__(self, ctx: nd.Context, path: Path) -> None:
        self.ctx, self.weights = ctx, nd.load_gguf(path, ctx)
        self.config = json.loads(gguf.GGUFReader(path).fields[CONFIG_KEY].contents())

    def linear(self, x: nd.Tensor, name: str) -> nd.Tensor:
        x = x @ self.weights[f"{name}.weight"].flatten(1).T
        return x + self.weights[f"{name}.bias"] if f"{name}.bias" in self.weights else x

    def norm(self, x: nd.Tensor, name: str) -> nd.Tensor:
        return x.apply("norm", 1e-5) * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def mask(self, h: int, w: int, size: int, shift: int) -> nd.Tensor:
        """Pixels that the shift brought together from opposite edges must not see each other."""
        rows, columns = (np.arange(n) >= n - shift for n in (h, w))
        region = partition(self.ctx.tensor(2 * rows[:, None] + columns, "f32")[None, :, :, None], size).numpy()
        return self.ctx.tensor(np.where(region != region.swapaxes(-1, -2), -100, 0)[:, :, None], "f32")

    def attention(self, x: nd.Tensor, name: str, heads: int, mask: nd.Tensor | None) -> nd.Tensor:
        b, windows, n, c = x.shape
        q, k, v = self.linear(x, f"{name}.qkv").view(b, windows, n, 3, heads, -1).permute(3, 0, 1, 4, 2, 5).unbind(0)
        scores = q @ k.mT * (c // heads) ** -0.5 + self.weights[f"{name}.position_bias"]
        scores = scores if mask is None else scores + mask
        return self.linear((scores.apply("soft_max") @ v).transpose(2, 3).flatten(3), f"{name}.output.dense")

    def block(self, x: nd.Tensor, name: str, heads: int, is_shifted: bool) -> nd.Tensor:
        _, h, w, _ = x.shape
        size = self.config["window_size"]
        shift = size // 2 if is_shifted and min(h, w) > size else 0
        y = partition(self.norm(x, f"{name}.layernorm_before").roll(-shift, (1, 2)), size)
        y = self.attention(y, f"{name}.attention", heads, self.mask(h, w, size, shift) if shift else None)
        x = x + unpartition(y, size, x.shape).roll(shift, (1, 2))
        y = self.linear(self.norm(x, f"{name}.layernorm_after"), f"{name}.intermediate.dense").apply("gelu_erf")
        return x + self.linear(y, f"{name}.output.dense")

    def merge_patches(self, x: nd.Tensor, name: str) -> nd.Tensor:
        b, h, w, c = x.shape
        x = x.view(b, h // 2, 2, w // 2, 2, c).permute(0, 1, 3, 4, 2, 5).flatten(3)
        return self.linear(self.norm(x, f"{name}.norm"), f"{name}.reduction")

    def forward(self, pixels: nd.Tensor) -> nd.Tensor:
        (b, c, h, w), p, depths = pixels.shape, self.config["patch_size"], self.config["depths"]
        x = pixels.view(b, c, h // p, p, w // p, p).permute(0, 2, 4, 1, 3, 5).flatten(3)
        x = self.norm(self.linear(x, "embeddings.patch_embeddings.projection"), "embeddings.norm")
        for stage, (depth, heads) in enumerate(zip(depths, self.config["num_heads"])):
            for index in range(depth):
                x = self.block(x, f"layers.{stage}.blocks.{index}", heads, is_shifted=index % 2 == 1)
            if stage + 1 < len(depths):
                x = self.merge_patches(x, f"layers.{stage}.downsample")
        return self.linear(self.norm(x, "layernorm").mean((1, 2)), "classifier")

    def compile(self) -> nd.Program:
        """For any batch size."""
        pixels = self.ctx.input(("batch", 3, self.config["image_size"], self.config["image_size"]), name="pixels")
        return self.ctx.compile(pixels, self.forward(pixels))


def _ported_weights(checkpoint: Mapping[str, Any], size: int) -> dict[str, Any]:
    """With shorter names, q, k and v fused, and the relative position bias looked up."""
    weights = {name.removeprefix("swin.").removeprefix("encoder."): value for name, value in checkpoint.items()}
    grid = np.indices((size, size)).reshape(2, -1)
    rows, columns = grid[:, :, None] - grid[:, None, :] + size - 1
    for name in [name.removesuffix(".self.query.bias") for name in weights if name.endswith(".self.query.bias")]:
        for kind in ("weight", "bias"):
            parts = [weights[f"{name}.self.{part}.{kind}"] for part in ("query", "key", "value")]
            weights[f"{name}.qkv.{kind}"] = np.concatenate(parts)
        table = weights[f"{name}.self.relative_position_bias_table"]
        weights[f"{name}.position_bias"] = table[rows * (2 * size - 1) + columns].transpose(2, 0, 1)
    return {name: value for name, value in weights.items() if ".self." not in name}


def convert(model: str, path: Path) -> None:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    config_file, weights_file = (
        Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))
        for name in ("config.json", "model.safetensors")
    )
    config, writer = config_file.read_text(encoding="utf-8"), gguf.GGUFWriter(path, "swin")
    writer.add_string(CONFIG_KEY, config)
    for name, value in _ported_weights(load_file(weights_file), json.loads(config)["window_size"]).items():
        nd.add_gguf_tensor(writer, name, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def classify(swin: Swin, image: Path) -> None:
    from PIL import Image

    size = swin.config["image_size"]
    colours = np.asarray(Image.open(image).convert("RGB").resize((size, size), Image.Resampling.BICUBIC)) / 255
    (logits,) = swin.compile()(((colours - MEAN) / DEVIATION).astype(np.float32).transpose(2, 0, 1)[None])
    odds = np.exp(logits - logits.max())
    for label in np.argsort(-odds)[:5]:
        print(f"{odds[label] / odds.sum():6.1%}  {swin.config['id2label'][str(label)]}")


def compare(swin: Swin, model: str) -> bool:
    import torch

    from ggml_nd.tools.port.sources import allow_torchvision

    allow_torchvision()
    from transformers import SwinForImageClassification

    reference, program, errors = SwinForImageClassification.from_pretrained(model).eval(), swin.compile(), []
    for batch in (1, 2):
        pixels = np.random.default_rng(batch).normal(size=(batch, 3, *[swin.config["image_size"]] * 2)).astype("f4")
        with torch.no_grad():
            errors.append(np.abs(program(pixels) - reference(torch.from_numpy(pixels)).logits.numpy()).max())
        print(f"batch {batch}: the logits differ from transformers' by at most {errors[-1]:.1e}")
    return all(error < TOLERANCE for error in errors)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("convert", "classify", "compare"))
    parser.add_argument("gguf", type=Path)
    parser.add_argument("image", type=Path, nargs="?")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--native", action="store_true", help="move data with the one-pass CPU operator")
    arguments = parser.parse_args()
    if arguments.action == "convert":
        convert(arguments.model, arguments.gguf)
        return 0
    if arguments.action == "classify" and arguments.image is None:
        parser.error("classify needs an image")
    with nd.Context(arguments.device, native=arguments.native) as ctx:
        if arguments.action == "compare":
            return 0 if compare(Swin(ctx, arguments.gguf), arguments.model) else 1
        classify(Swin(ctx, arguments.gguf), arguments.image)
    return 0


if __name__ == "__main__":
    sys.exit(main())
