"""Builds a saved port, and runs it as its users would."""

import os
import subprocess

import gguf
import numpy as np
from compiled_c import LANGUAGES, STRICT, ggml_flags
from support import conda_variables, other_ggml, run, tool

import ggml_nd as nd


def linking(is_old):
    if not is_old:
        return ggml_flags()
    lib = other_ggml() / "lib"
    libraries = ["-isystem", lib.parent / "include", "-L", lib, "-lggml", "-lggml-base", f"-Wl,-rpath,{lib}"]
    return [*libraries, "-Wl,--allow-shlib-undefined"]


def build(folder, language="c", is_old=False, level="-O0"):
    compiler, *flags = LANGUAGES[language]
    program = folder.parent / f"{folder.name}-{language}-{is_old}"
    run(
        [
            tool(compiler),
            *flags,
            level,
            *STRICT,
            *sorted(folder.glob("*.c")),
            "-x",
            "none",
            *linking(is_old),
            "-lm",
            "-o",
            program,
        ]
    )
    return program


def write_tensors(path, tensors, calls=None):
    writer = gguf.GGUFWriter(path, "test")
    if calls:
        writer.add_array("ggml_nd.calls", calls)
    for name, (array, *dtype) in ((name, x if isinstance(x, tuple) else (x,)) for name, x in tensors.items()):
        nd.add_gguf_tensor(writer, name, array, *dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def as_input(x):
    x = np.asarray(x)
    return x.astype("f4" if x.dtype.kind == "f" else "i4")


def attempt(program, weights, tensors, *device, calls=None):
    """The exit status, and all that was printed."""
    given, variables = write_tensors(program.with_name("in.gguf"), tensors, calls), dict(os.environ)
    if program.name.endswith("True"):
        variables |= conda_variables()
    command = [program, weights, given, program.with_name("out.gguf"), *device]
    done = subprocess.run(command, capture_output=True, text=True, env=variables, cwd=program.parent)
    return done.returncode, done.stdout + done.stderr


def outputs_of(program, weights, inputs, *device, **more):
    tensors = {f"input.{at}": as_input(x) for at, x in enumerate(inputs)} | more
    status, text = attempt(program, weights, tensors, *device)
    assert status == 0, text
    found = nd.load_gguf(program.with_name("out.gguf"))
    return [np.array(found[f"output.{at}"]) for at in range(len(found))]


def assert_close(found, wanted, tolerance=1e-4):
    assert len(found) == len(wanted)
    for ours, theirs in zip(found, map(np.asarray, wanted)):
        assert ours.shape == (theirs.shape or (1,))
        assert np.abs(ours - theirs.astype("f8")).max() <= tolerance * np.abs(theirs).max()


def lines_of(folder, name="model"):
    return [line for end in "hc" for line in (folder / f"{name}.{end}").read_text().splitlines()]


def results_of_calls(program, weights, calls, *words):
    """`calls` are (entry, inputs). Gives the exit status, all that was printed, and OUT's tensors."""
    tensors = {
        f"call.{k}.input.{at}": as_input(x) for k, (_, inputs) in enumerate(calls) for at, x in enumerate(inputs)
    }
    status, text = attempt(program, weights, tensors, *words, calls=[entry for entry, _ in calls])
    return (
        status,
        text,
        {k: np.array(x) for k, x in nd.load_gguf(program.with_name("out.gguf")).items()} if not status else {},
    )
