"""Real architectures, as compiled C on other inputs than they were exported with."""

import re

import pytest
from ports import assert_close, build, lines_of, outputs_of

import ggml_nd as nd

torch = pytest.importorskip("torch")
ZOO = pytest.importorskip("zoo").ZOO
for package in ("timm", "transformers", "diffusers", "torchvision"):
    pytest.importorskip(package)

ON_VULKAN = ("swin", "convnext", "llama_gqa", "vae_kl", "wan")
WITH_KEPT_WEIGHTS = ("shufflenet", "swin2sr", "wav2vec2", "dit")


def other_inputs(inputs):
    """Tokens, masks and positions keep their values, in another order of the batch."""
    is_noise = [x.is_floating_point() and x.ndim > 1 and not torch.equal(x, x.round()) for x in inputs]
    return [torch.randn_like(x) if noisy else x.flip(0) for x, noisy in zip(inputs, is_noise)]


@pytest.mark.parametrize("name", [name for name in ZOO if name != "mochi"])
def test_compiled(name, tmp_path):
    model, example = ZOO[name]()
    folder, inputs = tmp_path / "port", other_inputs(example)
    nd.from_torch(model, example).save(folder, keep_weights=name in WITH_KEPT_WEIGHTS)
    wanted = [model(*inputs)]
    assert_close(outputs_of(build(folder), folder / "model.gguf", inputs), wanted, 1e-3)
    lines = lines_of(folder)
    assert max(map(len, lines)) <= 140 and not any(re.search(r"\bt\d+\b", line) for line in lines)
    if name in ON_VULKAN:
        old = build(folder, "c++", is_old=True)
        for device in ("cpu", "vulkan"):
            assert_close(outputs_of(old, folder / "model.gguf", inputs, device), wanted, 5e-3)


def test_a_shape_that_depends_on_data_is_refused():
    with pytest.raises(nd.GgmlNdError, match=r"aten.nonzero in model.transformer_blocks.0.attn1 \(MochiAttention\)"):
        nd.from_torch(*ZOO["mochi"]())


def test_depth_adds_no_line(tmp_path):
    from timm.models import VisionTransformer

    for depth in (2, 12):
        model = VisionTransformer(16, 8, embed_dim=8, depth=depth, num_heads=2, num_classes=3).eval()
        nd.from_torch(model, torch.randn(1, 3, 16, 16)).save(tmp_path / str(depth))
    assert len(lines_of(tmp_path / "2")) == len(lines_of(tmp_path / "12"))


def test_a_language_model_from_a_folder(cli, tmp_path):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=50, tie_word_embeddings=True)
    (model := transformers.LlamaForCausalLM(config).eval()).save_pretrained(tmp_path / "llama")
    folder = tmp_path / "port"
    status, output, errors = cli("port", f"hf:{tmp_path / 'llama'}", "-o", folder, "--shape", "input_ids=batch,seq:i32")
    assert status == 0 and "error at batch=1, seq=1" in output, errors
    assert "lm_head.weight" not in nd.load_gguf(folder / "model.gguf")
    ids = torch.randint(50, (3, 21))
    assert_close(outputs_of(build(folder), folder / "model.gguf", [ids]), [model(ids).logits.detach()])


def test_a_pretrained_model_from_timm(cli, tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except (OSError, hub.errors.HfHubHTTPError):
        pytest.skip("the model cannot be downloaded")
    shape = "batch,3,64,64"
    status, output, errors = cli("port", "timm:resnet18.a1_in1k", "-o", tmp_path, "--shape", shape, "--weights", "f16")
    assert status == 0 and "error at batch=1" in output, errors
    assert nd.load_gguf(tmp_path / "model.gguf")["layer4.1.conv2.weight.changed"].dtype == "f2"
