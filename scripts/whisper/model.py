"""Whisper with its mel front end, so that `encode` takes 30 s of samples at 16 kHz.

ggml-nd port scripts/whisper/model.py:whisper --generate -o whisper --name whisper --weights f16
cc -O2 -I whisper scripts/whisper/transcribe.c whisper/whisper.c -lggml -lggml-base -lm -o transcribe
./transcribe whisper/whisper.gguf speech.wav
"""

from __future__ import annotations

from typing import Any

import torch
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

NAME = "openai/whisper-tiny"


class LogMel(torch.nn.Module):
    def __init__(self, settings: WhisperFeatureExtractor) -> None:
        super().__init__()
        self.n_fft, self.hop = settings.n_fft, settings.hop_length
        self.register_buffer("window", torch.hann_window(settings.n_fft))
        self.register_buffer("filters", torch.tensor(settings.mel_filters.T, dtype=torch.float32))

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        spectrum = torch.stft(audio, self.n_fft, self.hop, window=self.window, return_complex=True)[..., :-1]
        levels = (self.filters @ (spectrum.real**2 + spectrum.imag**2)).clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.amax() - 8) + 4) / 4


class Whisper(WhisperForConditionalGeneration):
    main_input_name = "audio"

    def get_encoder(self) -> Any:
        return lambda audio: self.model.encoder(self.log_mel(audio))


def whisper() -> tuple[Whisper, torch.Tensor]:
    model, settings = Whisper.from_pretrained(NAME), WhisperFeatureExtractor.from_pretrained(NAME)
    model.log_mel = LogMel(settings)
    return model, 0.1 * torch.randn(1, settings.n_samples)
