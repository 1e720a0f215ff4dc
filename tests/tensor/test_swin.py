"""The Swin port, with a small random model, so that nothing is downloaded."""

import sys

import numpy as np
import pytest
from support import ROOT, run, run_python

SCRIPT = ROOT / "scripts" / "swin.py"


def test_it_matches_transformers_and_runs_from_gguf_without_torch(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    pytest.importorskip("ggml_nd.tools.port.sources").allow_torchvision()
    torch.manual_seed(0)
    config = transformers.SwinConfig(
        image_size=48, patch_size=2, embed_dim=12, depths=[2, 2, 2], num_heads=[2, 3, 4], window_size=6
    )
    config.id2label = {index: f"class {index}" for index in range(10)}
    model = transformers.SwinForImageClassification(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    model.save_pretrained(tmp_path)
    weights = tmp_path / "swin.gguf"
    run([sys.executable, SCRIPT, "convert", weights, "--model", tmp_path])
    for options in ([], ["--native"]):
        assert "batch 2" in run([sys.executable, SCRIPT, "compare", weights, "--model", tmp_path, *options])

    image = pytest.importorskip("PIL.Image")
    colours = np.random.default_rng(0).integers(0, 256, (48, 48, 3), np.uint8)
    image.fromarray(colours).save(tmp_path / "image.png")
    pixels = torch.tensor((colours / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).float().permute(2, 0, 1)
    words = [str(SCRIPT), "classify", str(weights), str(tmp_path / "image.png")]
    code = f"import runpy, sys; sys.modules['torch'] = None; sys.argv = {words}; "
    code += "runpy.run_path(sys.argv[0], run_name='__main__')"
    assert run_python(code).splitlines()[0].endswith(f"class {model.eval()(pixels[None]).logits.argmax()}")
