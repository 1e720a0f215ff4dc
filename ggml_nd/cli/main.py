"""The command: dispatch, errors and exit status."""

from __future__ import annotations

import importlib
import io
import os
import sys
from collections.abc import Sequence

from ggml_nd.cli.arguments import parse_arguments
from ggml_nd.errors import GgmlNdError

_BAD_INPUT, _INTERRUPTED, _CLOSED_PIPE = 2, 130, 141


def main(words: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(sys.argv[1:] if words is None else words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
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
        problem = str(error)
    except OSError as error:
        problem = f"{error.filename or 'standard output'}: {error.strerror}"
    except MemoryError:
        problem = "not enough memory"
    print(f"error: {problem}", file=sys.stderr)
    return _BAD_INPUT
