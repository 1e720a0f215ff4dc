"""A user's file through the C compiler's preprocessor, with empty stand-ins for the headers that are missing."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ggml_nd.errors import GgmlNdError

MAIN = "<stdin>"
_SECONDS = 10
_MAX_BYTES = 8_000_000
_MARKER = re.compile(r'#(?: ?line)? (\d+) "(.*)"')
_CONDITIONAL = re.compile(r"^[ \t]*#[ \t]*(?:el)?if(?:n?def)?\b(.*)", re.M)
_ESCAPED_LETTER = re.compile(r"\\U000([\da-fA-F]{5})")


@dataclass(frozen=True)
class CFile:
    text: str
    path: str = "-"
    folders: Sequence[str] = ()  # as -I
    defined: Sequence[str] = ()  # as -D
    undefined: Sequence[str] = ()  # as -U

    @property
    def folder(self) -> Path:
        return Path(self.path).absolute().parent


@dataclass(frozen=True)
class Unit:
    """The preprocessor's output."""

    file: CFile
    lines: Sequence[str]
    origins: Sequence[tuple[str, int]]  # the file and line that each line came from
    missing: Sequence[str]  # headers of the project's own
    macros: frozenset[str]

    def text_of(self, name: str) -> str:
        if name == MAIN:
            return self.file.text
        path = self.file.folder / name
        return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""

    def open_switches(self, name: str) -> list[tuple[str, int, int]]:
        """The macros that a file's `#if`s test and nothing defines, each with the lines that it rules."""
        lines, pending, found = self.text_of(name).split("\n"), [], []
        settled = {*self.macros, *self.file.undefined, "defined", "true", "false"}
        for number, line in enumerate(lines, 1):
            if match := _CONDITIONAL.match(line):
                words = re.findall(r"\b[A-Za-z]\w*", re.split(r"//|/\*", match[1])[0])
                tested = [(word, number) for word in words if word not in settled and "__has_" not in line]
                if re.match(r"\s*#\s*if", line):
                    pending.append(tested)
                elif pending:
                    pending[-1] += tested
            elif re.match(r"\s*#\s*endif", line) and pending:
                found += [(word, first, number) for word, first in pending.pop()]
        return found


def _run(file: CFile, flags: Sequence[str], scratch: Path) -> tuple[str, str]:
    """The output and the errors."""
    language = ["-x", "c"] if file.path.endswith(".c") else ["-x", "c++", "-std=c++17"]
    command = [*shlex.split(os.environ.get("CC") or "cc"), "-E", "-w", "-nostdinc", *language, *flags]
    command += ["-DGGML_MAX_DIMS=4"]  # as ggml.h has it, which is seldom at hand
    command += [f"-I{Path(folder).absolute()}" for folder in file.folders] + ["-I."]
    command += [f"-D{macro}" for macro in file.defined] + [f"-U{macro}" for macro in file.undefined] + ["-"]
    with open(scratch / "input", "rb") as source, open(scratch / "errors", "w+b") as errors:
        try:
            process = subprocess.Popen(command, stdin=source, stdout=subprocess.PIPE, stderr=errors, cwd=file.folder)
        except FileNotFoundError:
            raise GgmlNdError(f"check needs GCC or Clang, and found no {command[0]}; name one in CC") from None
        with process:
            assert process.stdout is not None
            timer = threading.Timer(_SECONDS, process.kill)
            timer.start()
            output = process.stdout.read(_MAX_BYTES + 1)
            timer.cancel()
        if len(output) > _MAX_BYTES or process.returncode < 0:
            raise GgmlNdError(f"with its headers and macros, a file may take {_MAX_BYTES:,} bytes and {_SECONDS} s")
        errors.seek(0)
        problems = errors.read(_MAX_BYTES).decode(errors="replace") if process.returncode else ""
    return output.decode(errors="replace"), problems


def _stand_ins(file: CFile, scratch: Path) -> tuple[Path, list[str]]:
    """A folder with an empty file for each missing header, and their names."""
    rule = _run(file, ["-M", "-MG", "-MT", "rule"], scratch)[0].removeprefix("rule:").replace("\\\n", " ")
    names = [name.replace("\\ ", " ") for name in re.findall(r"(?:\\ |\S)+", rule)]
    missing = [name for name in names if not os.path.isfile(file.folder / name)]
    root = scratch / "headers"
    folder = root.joinpath(*"abcdefgh")  # deep, for names that start with ../
    folder.mkdir(parents=True)
    for name in missing:
        if (path := Path(os.path.normpath(folder / name))).is_relative_to(root):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    return folder, missing


def _refuse_errors(problems: str, output: str) -> None:
    """A header's own errors, such as an `#error` for a platform that is not named, leave its functions readable."""
    for line in problems.splitlines():
        if "fatal error" in line or (line.startswith(MAIN) and " error: " in line):
            problem = re.sub(r"^(.*?):(\d+):[\d:]* (fatal )?error: ", r"\1, line \2: ", line)
            raise GgmlNdError(problem.removeprefix(f"{MAIN}, "))
    if problems and not output:
        raise GgmlNdError(f"the preprocessor failed: {problems.splitlines()[0]}")


def preprocess(file: CFile) -> Unit:
    for folder in file.folders:
        if not os.path.isdir(folder):
            raise GgmlNdError(f"-I {folder}: there is no such folder")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "input").write_bytes(file.text.encode() + b"\n")
        stand_ins, missing = _stand_ins(file, scratch) if "include" in file.text else (scratch, [])
        output, problems = _run(file, ["-dD", "-idirafter", str(stand_ins)], scratch)
    _refuse_errors(problems, output)

    @cache
    def is_itself(name: str) -> bool:
        """Whether a header has included the checked file again."""
        return os.path.realpath(file.folder / name) == os.path.realpath(file.path)

    lines, origins, macros = [], [], set()
    origin, number = MAIN, 1
    for line in _ESCAPED_LETTER.sub(lambda match: chr(int(match[1], 16)), output).split("\n"):
        if marker := _MARKER.match(line):
            origin, number = marker[2], int(marker[1])
            continue
        if line.startswith("#define "):
            macros.update(re.findall(r"\w+", line)[1:2])
        elif line.strip() and not line.lstrip().startswith("#") and not is_itself(origin):
            lines.append(line)
            origins.append((origin, number))
        number += 1
    own = [name for name in missing if f'"{name}"' in file.text and not Path(name).name.startswith(("ggml.", "ggml-"))]
    return Unit(file, lines, origins, own, frozenset(macros))
