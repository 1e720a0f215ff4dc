"""Adds to ggml_nd/codegen/taken_names.txt the names that a printed function would clash with.

Those are the names that the compiler refuses for a function, after ggml's headers and C's standard ones. Give the
include folder of each ggml that users may have.
"""

from __future__ import annotations

import re
import subprocess
import sys
import textwrap
from pathlib import Path

from ggml_nd.codegen.names import is_free_function_name

LIST = Path(__file__).parents[1] / "ggml_nd" / "codegen" / "taken_names.txt"
GGML_HEADERS = "ggml ggml-alloc ggml-backend ggml-cpu gguf"
C_HEADERS = "assert ctype errno float inttypes limits locale math setjmp signal stdarg stdlib string time wchar wctype"


def clashes(include: Path) -> set[str]:
    """The names that we take for free, and the compiler does not."""
    head = "".join(f"#include <{name}.h>\n" for name in f"{GGML_HEADERS} {C_HEADERS}".split())
    command = ["cc", "-std=gnu11", "-I", str(include), "-x", "c", "-"]
    text = subprocess.run([*command, "-E", "-P", "-dD"], input=head, capture_output=True, text=True, check=True).stdout
    names = sorted(filter(is_free_function_name, set(re.findall(r"\b[A-Za-z_]\w*", text))))
    # Each name has a line of its own, which an error then points at.
    probes = "".join(f"#ifdef {name}\n#error\n#else\nstatic struct probe * {name}(void);\n#endif\n" for name in names)
    source = f"{head}struct probe;\n#line 5\n{probes}"
    errors = subprocess.run([*command, "-fsyntax-only"], input=source, capture_output=True, text=True).stderr
    return {names[int(line) // 5 - 1] for line in re.findall(r"^<stdin>:(\d+):\d+: error", errors, re.M)}


if __name__ == "__main__":
    found = set(LIST.read_text().split()).union(*(clashes(Path(folder)) for folder in sys.argv[1:]))
    LIST.write_text(textwrap.fill(" ".join(sorted(found)), 120) + "\n")
