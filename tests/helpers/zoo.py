"""Tiny random-weight instances of real architectures. ZOO[name]() gives (module in eval mode, example inputs).

Left out, as torch.export stops at their data-dependent Python: Longformer, Qwen2-VL and Qwen2.5-VL vision.
Mochi exports, but `nonzero` on its text mask makes some inner shapes depend on the data.
"""

from importlib import import_module

import torch
from torch import nn, randn

from ggml_nd.tools.port.sources import allow_torchvision

ZOO = {}

allow_torchvision()


class Call(nn.Module):
    """Makes `call(model, *tensors)` a module that takes and returns only tensors."""

    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs):
        out = self.call(self.model, *inputs)
        return out if isinstance(out, torch.Tensor) else out[0]


@torch.no_grad()
def reinit(model):
    """Gives every weight a say: no zero gates, tiny layer scales or identity norms."""
    for module in model.modules():
        for name, p in module.named_parameters(recurse=False):
            if name in ("A_log", "dt_bias", "logit_scale") or not p.is_floating_point():
                continue
            if isinstance(module, nn.Embedding) or "table" in name or "pos" in name:
                p.normal_(0, 0.5)
            elif "bias" in name:
                p.normal_(0, 0.1)
            elif p.squeeze().ndim <= 1:
                p.uniform_(0.6, 1.1)
            else:
                p.normal_(0, 0.8 * (p.numel() / max(p.shape[0], 1)) ** -0.5 if p.shape[0] > 1 else 0.5)


def calibrate(model, inputs):
    """Sets batch norms' statistics from the inputs, or the signal dies out in deep convolutional nets."""
    norms = [m for m in model.modules() if getattr(m, "running_var", None) is not None]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        model(*inputs)
    for norm in norms:
        norm.eval().running_var.clamp_(min=0.05)


def add(name, build, inputs, call=None):
    """`inputs` is one shape, or a function that gives the tensors."""

    def make():
        torch.manual_seed(0)
        model = build()
        reinit(model)
        model = (Call(model, call) if call else model).eval().requires_grad_(False)
        examples = tuple(inputs()) if callable(inputs) else (randn(inputs),)
        calibrate(model, examples)
        return model, examples

    ZOO[name] = make


def find(path):
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)


def new(path, *args, **config):
    return lambda: find(path)(*args, **config)


def timm(name, **config):
    return new("timm.create_model", name, num_classes=10, **config)


def hf(path, **config):
    def build():
        cls = find("transformers." + path)
        return cls(cls.config_class(**config))

    return build


def first(model, *inputs):
    return model(*inputs)


def ids(n):
    return lambda: [torch.randint(3, 100, (2, n))]


IMAGE = (2, 3, 32, 32)
VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}

# ---- timm
SWIN = {"img_size": 32, "patch_size": 2, "window_size": 4, "embed_dim": 16, "depths": (2, 2), "num_heads": (2, 4)}
add("swin", new("timm.models.SwinTransformer", num_classes=10, **SWIN), IMAGE)


def maxxvit(name):
    from dataclasses import replace

    from timm.models.maxxvit import MaxxVit, model_cfgs

    cfg = model_cfgs[name]
    attention = replace(cfg.transformer_cfg, dim_head=8, partition_ratio=16)
    cfg = replace(cfg, embed_dim=(16, 32), depths=(1, 1), block_type=cfg.block_type[1:3], stem_width=16)
    return MaxxVit(replace(cfg, transformer_cfg=attention, head_hidden_size=None), img_size=64, num_classes=10)


add("maxvit", lambda: maxxvit("maxvit_tiny_tf"), (2, 3, 64, 64))
add("hiera", timm("hiera_tiny_224", img_size=(64, 64), embed_dim=8, stages=(1, 1, 2, 1)), (2, 3, 64, 64))


def mvit():
    from timm.models.mvitv2 import MultiScaleVit, MultiScaleVitCfg

    cfg = MultiScaleVitCfg(depths=(1, 1, 1, 1), embed_dim=8)
    return MultiScaleVit(cfg, img_size=(64, 64), num_classes=10)


add("mvitv2", mvit, (2, 3, 64, 64))
add(
    "volo",
    new(
        "timm.models.VOLO",
        (1, 1, 1, 1),
        img_size=64,
        stem_hidden_dim=8,
        embed_dims=(16, 32, 32, 32),
        num_heads=(2, 4, 4, 4),
        num_classes=10,
    ),
    (2, 3, 64, 64),
)
add("mobilevit", timm("mobilevit_xxs"), (2, 3, 64, 64))
add("convnext", timm("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 16, 32, 32), conv_mlp=False), (2, 3, 64, 64))

# ---- torchvision
add(
    "shufflenet", new("torchvision.models.ShuffleNetV2", [2, 2, 2], [8, 16, 32, 64, 64], num_classes=10), (2, 3, 64, 64)
)
add(
    "video_swin",
    new("torchvision.models.video.SwinTransformer3d", [2, 4, 4], 16, [2, 2], [2, 4], [2, 2, 2], num_classes=10),
    (2, 3, 8, 32, 32),
)


# ---- transformers
add(
    "sam_vision",
    hf(
        "SamVisionModel",
        **VIT,
        mlp_dim=64,
        output_channels=16,
        image_size=48,
        patch_size=8,
        window_size=4,
        global_attn_indexes=[1],
    ),
    (2, 3, 48, 48),
    first,
)
add(
    "swin2sr",
    hf("Swin2SRForImageSuperResolution", image_size=16, embed_dim=16, depths=[2], num_heads=[2], window_size=4),
    (2, 3, 16, 16),
    first,
)
VIDEO = dict(VIT, image_size=32, num_frames=4)
add("videomae", hf("VideoMAEModel", **VIDEO, patch_size=8), (2, 4, 3, 32, 32), first)
add("vivit", hf("VivitModel", **VIDEO, tubelet_size=[2, 8, 8]), (2, 4, 3, 32, 32), first)


def idefics3():
    config = find("transformers.Idefics3Config")(vision_config=VIT, text_config=dict(VIT, model_type="llama"))
    return find("transformers.models.idefics3.modeling_idefics3.Idefics3Connector")(config)


add("idefics3_connector", idefics3, (2, 64, 32))
add(
    "t5",
    hf("T5ForConditionalGeneration", vocab_size=100, d_model=32, d_kv=8, d_ff=64, num_layers=3, num_heads=4),
    lambda: [*ids(9)(), *ids(5)()],
    lambda model, source, target: model(input_ids=source, decoder_input_ids=target, use_cache=False),
)
add(
    "llama_gqa",
    hf(
        "LlamaForCausalLM",
        **dict(VIT, num_attention_heads=4),
        num_key_value_heads=2,
        vocab_size=100,
        use_cache=False,
        attn_implementation="eager",
    ),
    ids(12),
    first,
)
add(
    "mamba2",
    hf(
        "Mamba2ForCausalLM",
        hidden_size=32,
        num_hidden_layers=2,
        num_heads=4,
        head_dim=16,
        n_groups=2,
        state_size=8,
        chunk_size=4,
        vocab_size=100,
        use_cache=False,
    ),
    ids(12),
    first,
)
add(
    "whisper_encoder",
    hf(
        "models.whisper.modeling_whisper.WhisperEncoder",
        d_model=32,
        encoder_layers=2,
        encoder_attention_heads=2,
        encoder_ffn_dim=64,
        num_mel_bins=8,
        max_source_positions=16,
    ),
    (2, 8, 32),
    first,
)
add(
    "wav2vec2",
    hf(
        "Wav2Vec2Model",
        **VIT,
        conv_dim=(16, 16),
        conv_kernel=(10, 3),
        conv_stride=(5, 2),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
    ),
    (2, 400),
    first,
)

# ---- diffusers
DIT = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4}


def denoiser(name, cls, config, latent, more=lambda: {}, text=True, step=500.0):
    """The latent, a timestep, the text and `more` are all inputs, passed by keyword."""

    def named():
        words = {"encoder_hidden_states": randn(2, 6, 32)} if text else {}
        return {"hidden_states": randn(latent), "timestep": torch.tensor([step, step / 4]), **words, **more()}

    keys = list(named())
    add(
        name,
        new("diffusers." + cls, **{**DIT, **config}),
        lambda: named().values(),
        lambda model, *inputs: model(**dict(zip(keys, inputs))),
    )


def pooled():
    return {"pooled_projections": randn(2, 16)}


def mask():
    return {"encoder_attention_mask": (torch.arange(6) < torch.tensor([[6], [4]])).float()}


def positions():
    return {"img_ids": torch.cartesian_prod(*map(torch.arange, (1.0, 4.0, 4.0))), "txt_ids": torch.zeros(6, 3)}


LATENT, CLIP = (2, 4, 8, 8), (2, 4, 3, 8, 8)
denoiser(
    "flux",
    "FluxTransformer2DModel",
    {"num_single_layers": 1, "joint_attention_dim": 32, "pooled_projection_dim": 16, "axes_dims_rope": (4, 6, 6)},
    (2, 16, 4),
    lambda: pooled() | positions(),
    step=0.5,
)
denoiser(
    "dit",
    "DiTTransformer2DModel",
    {"sample_size": 8, "num_embeds_ada_norm": 10},
    LATENT,
    lambda: {"class_labels": torch.tensor([1, 7])},
    text=False,
)
denoiser(
    "pixart",
    "PixArtTransformer2DModel",
    {"sample_size": 8, "cross_attention_dim": 32, "caption_channels": 32, "use_additional_conditions": False},
    LATENT,
    mask,
)
denoiser(
    "wan",
    "WanTransformer3DModel",
    {"out_channels": 4, "text_dim": 32, "freq_dim": 32, "ffn_dim": 64, "rope_max_seq_len": 16},
    CLIP,
)
denoiser(
    "hunyuan_video",
    "HunyuanVideoTransformer3DModel",
    {
        "out_channels": 4,
        "num_layers": 1,
        "num_single_layers": 1,
        "num_refiner_layers": 1,
        "text_embed_dim": 32,
        "pooled_projection_dim": 16,
        "rope_axes_dim": (4, 6, 6),
        "guidance_embeds": False,
    },
    CLIP,
    lambda: pooled() | mask(),
)
denoiser(
    "mochi",
    "MochiTransformer3DModel",
    {"pooled_projection_dim": 16, "text_embed_dim": 32, "time_embed_dim": 16, "max_sequence_length": 6},
    CLIP,
    mask,
)
add(
    "ltx",
    new("diffusers.LTXVideoTransformer3DModel", **DIT, out_channels=4, cross_attention_dim=32, caption_channels=32),
    lambda: [randn(2, 32, 4), randn(2, 6, 32), torch.tensor([500.0, 125.0]), *mask().values()],
    lambda model, *inputs: model(*inputs, num_frames=2, height=4, width=4),
)


def decoder(name, cls, latent, **config):
    def build():
        model = find("diffusers." + cls)(**config)
        model.encoder = None
        return model

    add(name, build, latent, lambda model, z: model.decode(z))


decoder(
    "vae_kl",
    "AutoencoderKL",
    LATENT,
    block_out_channels=(16, 32),
    norm_num_groups=4,
    down_block_types=("DownEncoderBlock2D",) * 2,
    up_block_types=("UpDecoderBlock2D",) * 2,
)
decoder(
    "wan_vae",
    "AutoencoderKLWan",
    (2, 4, 2, 4, 4),
    base_dim=8,
    z_dim=4,
    dim_mult=[1, 2, 2],
    num_res_blocks=1,
    temperal_downsample=[False, True],
)
decoder(
    "cogvideox_vae",
    "AutoencoderKLCogVideoX",
    (2, 4, 3, 4, 4),
    latent_channels=4,
    block_out_channels=(8, 16),
    down_block_types=("CogVideoXDownBlock3D",) * 2,
    up_block_types=("CogVideoXUpBlock3D",) * 2,
    layers_per_block=1,
    norm_num_groups=2,
    temporal_compression_ratio=2,
)
decoder(
    "hunyuan_vae",
    "AutoencoderKLHunyuanVideo",
    (2, 4, 2, 4, 4),
    latent_channels=4,
    block_out_channels=(8, 8, 16),
    down_block_types=("HunyuanVideoDownBlock3D",) * 3,
    up_block_types=("HunyuanVideoUpBlock3D",) * 3,
    layers_per_block=1,
    norm_num_groups=2,
    spatial_compression_ratio=4,
)
