"""The command line's grammar."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence

from ggml_nd.calls.targets import TARGETS
from ggml_nd.codegen.function_spec import DEFAULT_NAME

_EXAMPLES = """examples:
  ggml-nd explain "b c (h p) (w q) -> b (c p q) h w" p=2 q=2
  ggml-nd explain --shape 2,3,5 --axes 2,0,1
  ggml-nd explain "x.view(B, T, H, D).transpose(1, 2)" --format c
  ggml-nd explain model.py --function Block.patchify patch_size=2
  ggml-nd check port.cpp "b t (h d) -> b h t d" --function split_heads
  ggml-nd check port.cpp model.py:Block.patchify --lines 55-77 -I include
  ggml-nd port timm:resnet18.a1_in1k -o resnet --shape batch,3,224,224
  ggml-nd diff timm:resnet18.a1_in1k run.gguf --sample cat.jpg
"""
_SPEC = "an einops pattern, PyTorch or NumPy lines, or a file of those (- for standard input)"
_ASSIGNMENT = re.compile(r"([^\W\d][\w.]*\s*=\s*[-+\w.*/]*[,\s]*)+|[\w.]+=[-(\[\d][-\d.,\s)\]]*")
_SHAPE = re.compile(r"(\w[-\w*+/]*(,[-\w*+/]+)+|[A-Z]\w?)(:\w+)?")
_NAMED_SHAPE = re.compile(r"[\w.]+=(\w[-\w*+/]*,[-\w*+/,]*(:\w+)?|[\w*]+:\w+|(\d+\*)?[A-Z]\w?([-*+/]+\w+)*)")


def _share(text: str) -> float:
    try:
        return float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        raise argparse.ArgumentTypeError(f"write it as 0.02 or 2%, not as {text}") from None


def _add_request(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", nargs="?", metavar="SPEC", help=_SPEC)
    parser.add_argument("sizes", nargs="*", metavar="NAME=SIZE", help="sizes that are known")
    shape = "a shape in PyTorch's order, as numbers or names; one for each tensor, by first use or as in x=B,T,C"
    parser.add_argument("--shape", dest="shapes", action="append", default=[], metavar="SHAPE", help=shape)
    parser.add_argument("--axes", help="PyTorch's permute arguments, in place of SPEC")
    parser.add_argument("--dtype", default="f32", help="the element type (default: f32)")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ggml-nd",
        description="N-dimensional permutations for ggml.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    explain = commands.add_parser("explain", help="rewrite a permutation as ggml calls")
    _add_request(explain)
    explain.add_argument("--function", metavar="NAME", help="read this function or Class.method of a Python file")
    explain.add_argument("--lines", metavar="FIRST-LAST", help="read these lines of a Python file")
    explain.set_defaults(file=None)
    explain.add_argument(
        "--target", default="any", choices=TARGETS, type=str.lower, help="any: the fewest copies; else the least time"
    )
    explain.add_argument("--threads", type=int, default=8, help="the CPU threads to plan for (default: 8)")
    explain.add_argument("--format", default="text", choices=("text", "c", "python", "json"))
    explain.add_argument("--name", default=DEFAULT_NAME, metavar="FUNCTION", help="the printed function's name")
    explain.add_argument("--view", action="store_true", help="leave the last copy as a view, as for ggml_mul_mat")
    explain.add_argument("--native", action="store_true", help="call the one-pass CPU operator of ggml_nd.h")
    explain.add_argument("--ggml", default="", metavar="VERSION", help="1.0: with --target cpu, use its faster copies")
    explain.add_argument("--tune", action="store_true", help="race the best candidates on this machine")
    explain.add_argument("--device", help="where to check and tune (default: cpu, or to tune the target's device)")

    check = commands.add_parser("check", help="run hand-written ggml code against a pattern")
    check.add_argument("file", metavar="FILE", help="C or C++: a file, a function or a snippet")
    _add_request(check)
    check.add_argument("--function", metavar="NAME", help="which function, if the file has several")
    check.add_argument("--lines", metavar="FIRST-LAST", help="only the statements on these lines")
    for flag, name, value, purpose in (
        ("--input", "inputs", "NAME", "the tensor that is SPEC's input; once for each, in SPEC's order"),
        ("--result", "results", "NAME", "the tensor that is SPEC's result; once for each, in SPEC's order"),
        ("-I", "folders", "FOLDER", "where else to look for headers"),
        ("-D", "defined", "MACRO", "define a macro, also as MACRO=VALUE"),
        ("-U", "undefined", "MACRO", "say that a macro is not defined"),
    ):
        check.add_argument(flag, dest=name, action="append", default=[], metavar=value, help=purpose)

    port = commands.add_parser("port", help="turn a PyTorch model into C and a GGUF file")
    diff = commands.add_parser("diff", help="find the first module at which a ggml program leaves its PyTorch model")
    source = "FILE.py:FUNCTION, FILE.pt2, hf:NAME or timm:NAME; both kinds of file are run as code"
    port.add_argument("source", metavar="SOURCE", help=source)
    diff.add_argument("source", metavar="SOURCE", help="FILE.py:FUNCTION, which is run as code, hf:NAME or timm:NAME")
    diff.add_argument("run", metavar="RUN.gguf", help="the program's tensors, from ggml_nd.h or from main --record")
    port.add_argument("-o", "--output", required=True, metavar="FOLDER")
    shape = "one for each input, as in batch,3,224,224 or input_ids=batch,seq:i32; a name stays open"
    sample = "real inputs: images, sound, a text on each line of a .txt file, or a GGUF file like main's IN"
    for command in (port, diff):
        command.add_argument("--shape", dest="shapes", action="append", default=[], metavar="SHAPE", help=shape)
        command.add_argument("sizes", nargs="*", metavar="NAME=SIZE", help="an open size's value in the example")
        command.add_argument(
            "--sample", dest="samples", action="extend", nargs="+", default=[], metavar="FILE", help=sample
        )
        command.add_argument(
            "--generate", action="store_true", help="take a transformers model as encode and decode, with caches"
        )
    diff.add_argument("--chart", metavar="FILE.svg", help="draw the error through the model")
    port.add_argument("--name", default="model", help="of the files, and before each name in C (default: model)")
    port.add_argument("--target", default="any", choices=TARGETS, type=str.lower, help="any: right on every backend")
    types = "f32 (default), f16, bf16, q8_0, q4_0 to q5_1, q2_k to q6_k, or auto, with --error and --sample"
    port.add_argument("--weights", default="f32", metavar="TYPE", help=types)
    port.add_argument("--error", type=_share, metavar="E", help="the most that an output may differ on the samples")
    port.add_argument("--keep-weights", action="store_true", help="neither fold nor reorder the checkpoint's weights")
    port.add_argument("--native", action="store_true", help="use the faster CPU kernels of ggml_nd.h")
    port.add_argument("--force", action="store_true", help="replace files that were edited")

    gen = commands.add_parser("gen", help="turn named patterns into one verified header")
    gen.add_argument("file", metavar="OPS.toml")
    gen.add_argument("-o", "--output", required=True, metavar="ops.h")
    gen.add_argument("--check", action="store_true", help="write nothing, and exit 1 if the header is stale")

    commands.add_parser("header", help="print ggml_nd.h: faster CPU nodes, and the recorder for diff")

    actions = commands.add_parser("gguf", help="list, fold or rearrange a GGUF file's tensors").add_subparsers(
        dest="action", required=True, metavar="ACTION"
    )
    ls = actions.add_parser("ls", help="show true shapes, and what ggml would reject")
    ls.add_argument("file", metavar="FILE")
    ls.add_argument("--json", action="store_true")
    fold = actions.add_parser("fold", help="make tensors above rank 4 loadable by stock ggml")
    rearrange = actions.add_parser("rearrange", help="permute some tensors, quantized ones too")
    for action in (fold, rearrange):
        action.add_argument("file", metavar="IN")
        action.add_argument("output", metavar="OUT")
        action.add_argument("--force", action="store_true", help="replace OUT if it exists")
    rearrange.add_argument("pattern", metavar="PATTERN", help="an einops pattern for the true shape")
    rearrange.add_argument("sizes", nargs="*", metavar="NAME=SIZE")
    rearrange.add_argument(
        "--tensor", required=True, action="append", metavar="GLOB", help="may be given several times"
    )
    rearrange.add_argument(
        "--rows", action="append", default=[], metavar="RANGE", help="only these of the outermost axis: 8-19, or 8:20"
    )

    commands.add_parser("info", help="show ggml's version and path, devices and instruction sets")
    return parser


def _joined_lists(words: Sequence[str]) -> list[str]:
    """`--shape 2 3` and `--axes -1,0,1` as one word each, which argparse would take for several or for a flag."""
    joined: list[str] = []
    for word in words:
        last = joined[-1] if joined else ""
        is_more = re.fullmatch(r"-?\d[-\d,)\]]*|[x,]", word) or (
            last.endswith((",", " x")) and re.fullmatch(r"[\w,)\]]+", word)
        )
        # Another tensor's shape, as in `--shape x=B,C w=D,C`, and not a value such as `p=2` or `size=(2,3)`.
        is_shape = _SHAPE.fullmatch(word) or ("=" in last.removeprefix("--shape=") and _NAMED_SHAPE.fullmatch(word))
        if last.startswith("--shape=") and is_shape and not last.endswith((",", " x")):
            joined.append(f"--shape={word}")
        elif last in ("--shape", "--axes", "--rows") and not word.startswith("--"):
            joined[-1] += f"={word}"
        elif last.startswith(("--shape=", "--axes=")) and is_more:
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    arguments, rest = parser.parse_known_args(_joined_lists(words))
    # argparse gives up on positional arguments once a flag has come between them.
    if rest and ("sizes" not in arguments or any(re.match(r"-[-\w]", word) for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if "spec" in arguments:
        loose = [*([] if arguments.spec is None else [arguments.spec]), *arguments.sizes, *rest]
        spec = next(
            (word for word in loose if not _ASSIGNMENT.fullmatch(word) or re.search(r"=.*[A-Za-z]\.", word)), None
        )
        arguments.spec, arguments.sizes = spec, [word for word in loose if word is not spec]
    elif rest:
        arguments.sizes += rest
    return arguments
