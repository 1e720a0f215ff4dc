"""The guide's commands, in order. A comment after one is part of what it prints."""

import glob
import shlex
import subprocess

import numpy as np
import pytest
from support import ROOT, blocks, needs

from ggml_nd.runtime.library import bundled_folder


@pytest.mark.slow
def test_the_guide(cli, tmp_path, monkeypatch):
    needs("timm")
    hub, images = pytest.importorskip("huggingface_hub"), pytest.importorskip("PIL.Image")
    try:
        hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except (OSError, hub.errors.HfHubHTTPError):
        pytest.skip("the model cannot be downloaded")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GGML", str(tmp_path / "ggml"))
    for folder in ("photos", "ggml/lib"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "ggml" / "include").symlink_to(bundled_folder() / "include")
    (library,) = bundled_folder().glob("libggml_nd_native.*")
    for name in ("libggml", "libggml-base", library.stem):
        (tmp_path / "ggml" / "lib" / f"{name}{library.suffix}").symlink_to(library)
    for seed in range(2):
        blots = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype="u1")
        images.fromarray(blots).resize((320, 240)).save(f"photos/{seed}.jpg")

    for line in "".join(blocks(ROOT / "docs" / "guide.md", "sh")).splitlines():
        command, _, expected = line.partition("  # ")
        if command.startswith("ggml-nd "):
            words = (path for word in shlex.split(command)[1:] for path in sorted(glob.glob(word)) or [word])
            status, output, errors = cli(*words)
        else:
            done = subprocess.run(command, shell=True, capture_output=True, text=True)
            status, output, errors = done.returncode, done.stdout, done.stderr
        assert status == ("wrong" in expected or "too much" in expected) and expected in output, line + output + errors
    assert (tmp_path / "small" / "net.gguf").stat().st_size < (tmp_path / "net" / "net.gguf").stat().st_size / 3
