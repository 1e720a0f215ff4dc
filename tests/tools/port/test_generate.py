"""`port --generate`, against the tokens and the text that transformers gives."""

import re

import gguf
import pytest
from compiled_c import STRICT, ggml_flags
from ports import build, results_of_calls
from support import ROOT, needs, run, tool

torch = pytest.importorskip("torch")
needs("transformers")
import tokenizers  # noqa: E402
from generators import generator, transformers  # noqa: E402


def byte_level_tokenizer():
    words = ["<pad>", "<s>", "</s>", *(f"\u0120w{n}\u00c3\u00a9\u010a"[n % 2 : 4 + n % 3 * 9] for n in range(100, 225))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(words)}, "<pad>"))
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def sentence_piece_tokenizer():
    words = ["<pad>", "<s>", "</s>", *(f"\u2581w{n}\u00e9"[n % 2 :] for n in range(125))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(words)}, "<pad>"))
    backend.decoder = tokenizers.decoders.Metaspace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


@pytest.mark.parametrize(("name", "tokenizer"), [("mistral", byte_level_tokenizer), ("bart", sentence_piece_tokenizer)])
def test_greedy_tokens_and_their_text(cli, tmp_path, name, tokenizer):
    model, folder, prompt = generator(name), tmp_path / "port", torch.tensor([[5, 9, 77, 3, 3, 120, 41, 8, 66]])
    model.generation_config = transformers.GenerationConfig(eos_token_id=2, pad_token_id=0, decoder_start_token_id=0)
    for part in (model, tokenizer()):
        part.save_pretrained(tmp_path / "model")
    status, output, errors = cli("port", f"hf:{tmp_path / 'model'}", "--generate", "-o", folder)
    assert status == 0 and "a long past, up to 263" in output and "after rewind" in output, output + errors
    has_encoder = model.config.is_encoder_decoder
    calls = [("encode", (prompt,)), ("decode", ([[0]],))] if has_encoder else [("decode", (prompt,))]
    wanted = model.generate(prompt, max_new_tokens=20, do_sample=False)[0, 1 if has_encoder else 9 :]
    for is_old, device in ((False, "cpu"), (True, "vulkan")):
        _, text, found = results_of_calls(
            build(folder, is_old=is_old), folder / "model.gguf", calls, device, "--generate=20"
        )
        assert found["tokens"].tolist() == wanted.tolist()
        assert tokenizer().decode(wanted, skip_special_tokens=True) + "\n" in text
    assert "ggml_concat" not in re.sub(r"(?s)// Queries beyond.*?\n}", "", (folder / "model.c").read_text())
    assert gguf.GGUFReader(folder / "model.gguf").fields["tokenizer.ggml.eos_token_id"].contents() == 2


def test_a_batch_with_quantized_weights_and_an_f16_cache(cli, tmp_path):
    generator("llama").save_pretrained(tmp_path / "model")
    words = ["--generate", "-o", folder := tmp_path / "port", "--weights", "q4_0", "--shape", "2,n"]
    status, output, errors = cli("port", f"hf:{tmp_path / 'model'}", *words)
    assert status == 0 and "keys[2] (f16 cache)" in output, output + errors
    assert len(gguf.GGUFReader(folder / "model.gguf").fields["ggml_nd.port.matrices"].contents()) == 15
    prompt = torch.tensor([[5, 9, 77], [4, 8, 100]])
    both, swapped = (
        results_of_calls(main, folder / "model.gguf", [("decode", (x,))], "--generate=4")[2]["tokens"]
        for main in [build(folder)]
        for x in (prompt, prompt.flip(0))
    )
    assert both.shape == (2, 4) and both.tolist() == swapped[::-1].tolist() != swapped.tolist()


@pytest.mark.parametrize(
    ("name", "words", "problem"),
    [
        ("mamba", ["--generate"], "--generate cannot follow the state of MambaForCausalLM"),
        ("llama", ["--generate", "--shape", "batch,n"], "the batch is a number"),
        ("bart", [], "takes input_ids, attention_mask.*--shape input_ids=batch,n --shape decoder_input_ids=batch,m"),
    ],
)
def test_refusals_give_their_reason(cli, tmp_path, name, words, problem):
    generator(name).save_pretrained(tmp_path / "model")
    status, _, errors = cli("port", f"hf:{tmp_path / 'model'}", "-o", tmp_path / "port", *words)
    assert status == 2 and re.search(problem, errors, re.S), errors


@pytest.mark.slow
def test_whisper_writes_down_speech(cli, tmp_path):
    speak, script, folder = tool("espeak-ng"), ROOT / "scripts" / "whisper", tmp_path / "port"
    try:
        transformers.AutoConfig.from_pretrained("openai/whisper-tiny")
    except OSError:
        pytest.skip("whisper-tiny cannot be downloaded")
    words = ["--generate", "-o", folder, "--name", "whisper", "--weights", "f16"]
    status, output, errors = cli("port", f"{script / 'model.py'}:whisper", *words)
    assert status == 0, output + errors
    sources = [script / "transcribe.c", folder / "whisper.c"]
    run([tool("cc"), *STRICT, "-I", folder, *sources, *ggml_flags(), "-lm", "-o", tmp_path / "transcribe"])
    run([speak, "-v", "en-us", "-s", "140", "-w", tmp_path / "speech.wav", "Good morning. How are you today?"])
    text = run([tmp_path / "transcribe", folder / "whisper.gguf", tmp_path / "speech.wav"])
    assert re.findall(r"\w+", text.lower()) == ["good", "morning", "how", "are", "you", "today"]
    assert len((script / "transcribe.c").read_text().splitlines()) < 100
