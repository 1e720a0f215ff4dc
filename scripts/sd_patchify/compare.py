"""Replaces stable-diffusion.cpp's patchify helpers with generated ones in a copy of it, and compares the bytes.

No caller is touched. Written for the version in the source package stable-diffusion-cpp-python 0.4.7.
"""

from __future__ import annotations

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
HELPERS = {"dit": "common_dit.hpp", "tae": "tae.hpp", "wan": "wan.hpp"}
# From the first line of a definition to the brace that has its indentation.
DEFINITION = re.compile(r"^( *)(?:inline )?ggml_tensor\* (?:un)?patchify\(.*?^\1}\n", re.S | re.M)


def replace_helpers(source: Path, options: str) -> None:
    for stem, file in HELPERS.items():
        ops, header = source / f"{stem}.toml", source / f"{stem}_ops.h"
        ops.write_text(options + (HERE / ops.name).read_text())
        subprocess.run([sys.executable, "-m", "ggml_nd", "gen", ops, "-o", header], check=True)
        text, count = DEFINITION.subn("", (source / file).read_text())
        (source / file).write_text(text.replace("#include", f'#include "{header.name}"\n#include', 1))
        print(f"{file}: replaced {count} helpers")


def compiler(root: Path, source: Path) -> list[str]:
    folders = [source, root / "include", root / "thirdparty", root / "ggml" / "include"]
    return ["c++", "-std=c++17", "-DGGML_MAX_NAME=128", *(f"-I{folder}" for folder in folders)]


def results(root: Path, source: Path, ggml_build: Path, program: Path) -> bytes:
    libraries = [next(ggml_build.rglob(f"lib{name}.a")) for name in ("ggml", "ggml-cpu", "ggml-base")]
    files = [HERE / "callers.cpp", source / "util.cpp", *libraries]
    trimmed = ["-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"]  # so that little else need be linked
    subprocess.run([*compiler(root, source), *trimmed, *files, "-fopenmp", "-o", program], check=True)
    return subprocess.run([program], check=True, stdout=subprocess.PIPE).stdout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="stable-diffusion.cpp's folder")
    parser.add_argument("ggml_build", type=Path, help="a CMake build of its ggml, with static libraries")
    parser.add_argument("--concat", action="store_true", help='generate for target = "cpu" and ggml = "1.0"')
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "src"), Path(folder, "callers")
        shutil.copytree(arguments.root / "src", source)
        before = results(arguments.root, source, arguments.ggml_build, program)
        replace_helpers(source, 'target = "cpu"\nggml = "1.0"\n' if arguments.concat else "")
        after = results(arguments.root, source, arguments.ggml_build, program)
        subprocess.run(
            [*compiler(arguments.root, source), "-fsyntax-only", source / "stable-diffusion.cpp"], check=True
        )
    print(f"Every model compiles. The {len(before):,} bytes {'are the same' if before == after else 'DIFFER'}.")
    return int(before != after)


if __name__ == "__main__":
    sys.exit(main())
