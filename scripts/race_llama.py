"""Races a port of `--generate` against llama.cpp, on a prompt of 512 tokens and on single tokens after 512 and 2,000.

Build the port's `main` against the ggml of llama-cpp-python, and convert the same model to the same type for that.
The two run in turn, each at its default settings, and `main` also against itself as a control.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

import ggml_nd as nd

STEPS = 24
# The first call only warms up. The prompt that leads from 512 to 2,000 is not timed either.
LENGTHS = [8, 512, *[1] * STEPS, 2000 - 512 - STEPS, *[1] * STEPS]
TOKENS = [np.random.default_rng(at).integers(100, 20_000, (1, length), "i4") for at, length in enumerate(LENGTHS)]


def figures(seconds: list[float]) -> list[float]:
    return [seconds[1], statistics.median(seconds[2 : 2 + STEPS]), statistics.median(seconds[-STEPS:])]


def ours(arguments: argparse.Namespace, folder: Path) -> list[float]:
    writer = gguf.GGUFWriter(folder / "in.gguf", "calls")
    writer.add_array("ggml_nd.calls", ["decode", "reset", *["decode"] * (len(TOKENS) - 1)])
    for at, tokens in enumerate(TOKENS):
        nd.add_gguf_tensor(writer, f"call.{at + (at > 0)}.input.0", tokens)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    files = [arguments.weights, folder / "in.gguf", folder / "out.gguf"]
    subprocess.run([arguments.main, *files, "--threads", str(arguments.threads)], check=True)
    return figures(gguf.GGUFReader(folder / "out.gguf").fields["ggml_nd.seconds"].contents()[1:])


def theirs(model: llama_cpp.llama_model_p, threads: int) -> list[float]:
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = 2048, threads, threads
    context, seconds = llama_cpp.llama_init_from_model(model, settings), []
    for at, tokens in enumerate(TOKENS):
        start = time.perf_counter()
        batch = llama_cpp.llama_batch_get_one(np.ctypeslib.as_ctypes(tokens[0]), tokens.size)
        assert llama_cpp.llama_decode(context, batch) == 0 and llama_cpp.llama_get_logits(context)
        seconds.append(time.perf_counter() - start)
        if at == 0:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
    llama_cpp.llama_free(context)
    return figures(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("main", type=Path)
    parser.add_argument("weights", type=Path, help="the port's GGUF file")
    parser.add_argument("rival", type=Path, help="llama.cpp's GGUF file")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(bytes(arguments.rival), llama_cpp.llama_model_default_params())
    with tempfile.TemporaryDirectory() as folder:
        rounds = [
            [ours(arguments, Path(folder)), theirs(model, arguments.threads), ours(arguments, Path(folder))]
            for _ in range(arguments.rounds)
        ]
    for name, own, rival, control in zip(
        ("a prompt of 512", "a token at 512", "a token at 2,000"), *np.median(rounds, 0)
    ):
        times = f"{own * 1e3:8.1f} ms, llama.cpp {rival * 1e3:8.1f} ms"
        print(f"{name:18}{times}: {rival / own:.2f}x; control {control / own:.2f}x")


if __name__ == "__main__":
    main()
