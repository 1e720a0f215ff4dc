"""Small random models of transformers' generating architectures. `python generators.py NAME...` ports them."""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

import torch

from ggml_nd.cli.main import main
from ggml_nd.tools.port.sources import allow_torchvision

allow_torchvision()
import transformers  # noqa: E402

# Each setting goes to the configurations that have it.
SMALL = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "word_embed_proj_dim", "embed_dim"), 256),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layer", "n_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "encoder_num_hidden_layers", "decoder_num_hidden_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("intermediate_size", "d_ff", "dff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim"), 64),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "intermediate_size_mlp"), 32),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("vocab_size", "decoder_vocab_size"), 128),
    **dict.fromkeys(("pad_token_id", "decoder_start_token_id"), 0),
    **dict.fromkeys(("head_dim", "d_kv"), 64),
    **{"bos_token_id": 1, "eos_token_id": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2, "rotary_dim": 16},
}
LATENT = {"num_key_value_heads": 4, "head_dim": None, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
OWN = {
    **{
        name: {"sliding_window": 6} for name in ("mistral", "gemma2", "gemma3_text", "starcoder2", "cohere2", "gpt_oss")
    },
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), LATENT | {"q_lora_rank": 32, "kv_lora_rank": 32}),
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 6},
    "whisper": {"max_source_positions": 20, "num_mel_bins": 8, "begin_suppress_tokens": None},
    "bart": {"tie_word_embeddings": False},
    "m2m_100": {"decoder_start_token_id": 2},
    "t5": {"decoder_start_token_id": 0},
    "mt5": {"decoder_start_token_id": 0},
}


def generator(name):
    torch.manual_seed(0)
    kind = transformers.CONFIG_MAPPING[name]
    known = kind().to_dict()
    settings = {key: x for key, x in SMALL.items() if key in known} | OWN.get(name, {})
    config = kind(**{key: x for key, x in settings.items() if x is not None})
    classes = ["Seq2SeqLM", "SpeechSeq2Seq"] if config.is_encoder_decoder else ["CausalLM"]
    makers = (getattr(transformers, f"AutoModelFor{x}") for x in classes)
    model = next(maker for maker in makers if kind in maker._model_mapping).from_config(config)
    with torch.no_grad():  # so that attention is far from even, and a wrong position shows
        for weight in (x for x in model.parameters() if x.ndim > 1):
            weight.normal_(0, 1.5 / weight.shape[-1] ** 0.5 * (0.3 if "t5" in name else 1))
    return model.eval()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        report = io.StringIO()
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.redirect_stderr(report),
            contextlib.redirect_stdout(report),
        ):
            try:
                generator(name).save_pretrained(folder)
                status = main(["port", f"hf:{folder}", "--generate", "-o", str(Path(folder) / "port")])
            except Exception as error:
                status = f"{type(error).__name__}: {error}"
        print(
            name,
            status,
            *report.getvalue().splitlines()[-4:] * (status != 0),
            sep="\n    " if status else " ",
            flush=True,
        )
