"""The models that are raced, with random weights and inputs at batch 1."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ggml_nd.tools.port.sources import allow_torchvision

allow_torchvision()

Example = tuple[torch.nn.Module, torch.Tensor]


class _FirstOutput(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> Any:
        return self.model(x)[0]


def _timm(name: str) -> Example:
    import timm

    model = timm.create_model(name)
    return model, torch.randn(1, *model.pretrained_cfg["input_size"])


def _minilm() -> Example:
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    return _FirstOutput(BertModel(config, add_pooling_layer=False)), torch.randint(30000, (1, 128))


def _whisper_encoder() -> Example:
    from transformers import WhisperConfig, WhisperModel

    return _FirstOutput(WhisperModel(WhisperConfig()).encoder), torch.randn(1, 80, 3000)


def _wav2vec2() -> Example:
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    return _FirstOutput(Wav2Vec2Model(Wav2Vec2Config())), torch.randn(1, 48000)


def _vae_decoder() -> Example:
    from diffusers.models.autoencoders.vae import Decoder

    decoder = Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512), layers_per_block=2)
    return decoder, torch.randn(1, 4, 16, 16)


def _dac_decoder() -> Example:
    from transformers import DacConfig, DacModel

    return DacModel(DacConfig(decoder_hidden_size=768)).decoder, torch.randn(1, 1024, 32)


def _hifi_gan() -> Example:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    return SpeechT5HifiGan(SpeechT5HifiGanConfig()), torch.randn(1, 64, 80)


def _of_timm(*names: str) -> dict[str, Callable[[], Example]]:
    return {name.removesuffix("_224"): partial(_timm, name) for name in names}


MAIN_MODELS = {
    **_of_timm("vit_small_patch16_224", "convnext_tiny", "swin_tiny_patch4_window7_224", "resnet50", "resnet34"),
    **_of_timm("efficientnet_b0", "mobilenetv3_large_100"),
    "minilm": _minilm,
    "whisper_encoder": _whisper_encoder,
    "wav2vec2": _wav2vec2,
    "vae_decoder": _vae_decoder,
    "dac_decoder": _dac_decoder,
}
OTHER_MODELS = {
    **_of_timm("densenet121", "resnext50_32x4d", "regnety_008", "mobilenetv2_100", "inception_v3", "ghostnet_100"),
    **_of_timm("mobilevit_s"),
    "hifi_gan": _hifi_gan,
}


def example(name: str) -> Example:
    torch.manual_seed(0)
    model, x = (MAIN_MODELS | OTHER_MODELS)[name]()
    return model.eval(), x
