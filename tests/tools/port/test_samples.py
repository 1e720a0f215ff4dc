"""`--sample`, and the weights that are chosen by it."""

import re

import numpy as np
import pytest
from ports import build, outputs_of, write_tensors
from support import needs, run

import ggml_nd as nd

torch = pytest.importorskip("torch")
for name in ("transformers", "PIL", "soundfile", "soxr"):
    needs(name)
import soundfile  # noqa: E402
import tokenizers  # noqa: E402
from generators import generator, transformers  # noqa: E402
from PIL import Image  # noqa: E402

from ggml_nd.tools.port import sample_files, sources  # noqa: E402

WORDS = ["<pad>", "<s>", "</s>", *(f"w{n}" for n in range(125))]
LINES = [" ".join(np.random.default_rng(n).choice(WORDS[3:], 5 + n % 4)) for n in range(12)]


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return f"hf:{folder}"


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(WORDS)}, "<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    return saved(tmp_path_factory.mktemp("writer"), generator("llama"), tokenizer)


def prepared(source, *paths):
    return [x.inputs for x in sample_files.processed(sources.loaded(source), list(map(str, paths)), {})]


def test_text_as_editors_save_it(writer, tmp_path):
    (tmp_path / "a.txt").write_text("w3 w1\nw7\n")
    (tmp_path / "b.TXT").write_bytes(b"\xef\xbb\xbfw3 w1 \r\n\r\n  w7")
    for name in ("a.txt", "b.TXT"):
        assert [x["input_ids"].tolist() for x in prepared(writer, tmp_path / name)] == [[[6, 4]], [[10]]]
    for encoding in ("utf-16", "utf-16-le", "cp1252"):
        (tmp_path / "a.txt").write_bytes("w3 \u00e9".encode(encoding))
        with pytest.raises(nd.GgmlNdError, match="is not UTF-8"):
            prepared(writer, tmp_path / "a.txt")


def test_sound_at_any_rate_and_with_any_channels(tmp_path):
    config = transformers.Wav2Vec2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, conv_dim=[8] * 7)
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False)
    source = saved(tmp_path, transformers.Wav2Vec2Model(config), extractor)
    for rate, gains, kind in ((44100, [0.2, 0.8], "PCM_24"), (8000, [0.5], "PCM_16"), (16000, [1, 0, 0.5], "FLOAT")):
        soundfile.write(tmp_path / "a.wav", np.outer(np.sin(np.arange(rate) * 2000 / rate), gains), rate, kind)
        (found,) = prepared(source, tmp_path / "a.wav")[0]["input_values"].numpy()
        assert found.shape == (16000,) and np.abs(found - np.sin(np.arange(16000) / 8) / 2)[200:-200].max() < 1e-3


def test_images_give_the_shape_and_the_example(cli, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, image_size=16, patch_size=8))
    source = saved(tmp_path / "vit", model, transformers.ViTImageProcessor(size={"height": 16, "width": 16}))
    grey = np.random.default_rng(0).integers(256, size=(16, 16), dtype="u1")
    Image.fromarray(grey).save(tmp_path / "a.png")
    Image.fromarray(grey.astype("u2") * 257).save(tmp_path / "deep.png")
    (turned := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(grey)).convert("RGBA").save(tmp_path / "turned.png", exif=turned)
    Image.fromarray(grey).resize((40, 30)).save(tmp_path / "z.JPG")
    paths = [tmp_path / name for name in ("a.png", "deep.png", "turned.png", "z.JPG")]
    for inputs in prepared(source, *paths[:3]):
        assert np.allclose(inputs["pixel_values"], grey / 127.5 - 1, atol=1e-6)
    status, output, errors = cli("port", source, "-o", tmp_path / "port", "--sample", *paths)
    assert status == 0 and re.search(r"\(logits\): \S+e-0[678], and the best class agrees in 4 of 4", output), (
        output + errors
    )
    assert np.allclose(nd.load_gguf(tmp_path / "port" / "sample.gguf")["input.0"], grey / 127.5 - 1, atol=1e-6)
    status, _, errors = cli("port", source, "-o", tmp_path / "port", "--shape=1,3,32,32", "--sample", *paths)
    assert status == 2 and "a.png gives input 0 the shape (1, 3, 16, 16)" in errors, errors


def recorded_by(main, folder):
    run([main, folder / "model.gguf", folder / "sample.gguf", folder / "out.gguf", "--record", folder / "run.gguf"])
    return folder / "run.gguf"


def test_the_reported_error_is_that_of_the_compiled_port(cli, writer, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(LINES))
    words = ["-o", folder := tmp_path / "port", "--shape=input_ids=1,n", "--sample", tmp_path / "texts.txt"]
    status, output, errors = cli("port", writer, *words, "--weights=auto", "--error=3%")
    assert status == 0 and "on the 3 that were kept out" in output and "share of the error" in output, output + errors
    model, main = sources.loaded(writer).module, build(folder)
    inputs = [x["input_ids"] for x in prepared(writer, tmp_path / "texts.txt")]
    wanted = np.concatenate([model(x).logits.detach()[0] for x in inputs])
    found = np.concatenate([outputs_of(main, folder / "model.gguf", [x])[0][0] for x in inputs])
    error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
    assert cli("diff", writer, recorded_by(main, folder), "--sample", folder / "sample.gguf")[0] == 0
    assert 0.02 < error <= 0.03 and error == pytest.approx(float(re.search(r"\(logits\): ([\d.]+)", output)[1]), 0.05)


def test_samples_of_a_decoder(cli, writer, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(LINES[:4]))
    words = ["--generate", "-o", tmp_path / "port", "--sample", tmp_path / "texts.txt", "--weights=Q4_K"]
    status, output, errors = cli("port", writer, *words, "--error=0.01")
    assert status == 1 and "of 26 rows" in output and "above --error 0.01" in output, output + errors
    assert re.search(r"as q4_k .* as q5_0 ", output) and "next best type where rows do not divide by 256" in output


PLAIN = """
import torch

def net():
    return torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 8)), torch.randn(3, 32)
"""


def test_noise_gives_no_verdict_and_samples_do(cli, tmp_path):
    (tmp_path / "net.py").write_text(PLAIN)
    words = ["port", f"{tmp_path / 'net.py'}:net", "-o", tmp_path / "port"]
    status, output, _ = cli(*words, "--weights=q4_0")
    assert status == 0 and "q4_0 was judged on noise" in output
    rng = np.random.default_rng(0)
    paths = [write_tensors(tmp_path / f"{n}.gguf", {"input.0": rng.random((n, 32), "f4")}) for n in (1, 4, 2)]
    status, output, _ = cli(*words, "--weights=auto", "--error=1e-9", "--sample", *paths)
    assert status == 1 and re.search(r"The least that can be met is \S+e-0[78]", output), output
    assert "on noise" not in output and "error at batch=1" in output
    for more, problem in (
        (["--weights=auto", "--error=0.1"], "--sample"),
        (["--weights=auto", "--sample", paths[0]], "--error"),
    ):
        status, _, errors = cli(*words, *more)
        assert status == 2 and problem in errors
