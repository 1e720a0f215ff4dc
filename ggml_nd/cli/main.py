"""The command: dispatch, errors and exit status."""

from __future__ import annotations

import importlib
import io
import os
import sys
from collections.abc import Sequence

from ggml_nd.cli.arguments import parse_arguments
from ggml_nd.errors import GgmlNdError
from ggml_nd.tools.oracles.comparison import MismatchError

_DIFFERENCE, _BAD_INPUT, _INTERRUPTED, _CLOSED_PIPE = 1, 2, 130, 141


def main(words: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(sys.argv[1:] if words is None else words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        # Each command is imported when it is asked for, since gguf alone would double the start-up time.
        status: int = importlib.import_module(f"ggml_nd.cli.{arguments.command}").run(arguments)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _CLOSED_PIPE
    except GgmlNdError as error:
        problem, status = str(error), _DIFFERENCE if isinstance(error, MismatchError) else _BAD_INPUT
    except OSError as error:
        problem, status = f"{error.filename or 'standard output'}: {error.strerror}", _BAD_INPUT
    except MemoryError:
        problem, status = "not enough memory", _BAD_INPUT
    print(f"error: {problem}", file=sys.stderr)
    return status
