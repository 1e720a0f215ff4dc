"""ggml-nd header"""

from __future__ import annotations

import argparse

from ggml_nd.runtime.one_pass import header_text


def run(_: argparse.Namespace) -> int:
    print(header_text(), end="")
    return 0
