"""ggml-nd info"""

from __future__ import annotations

import argparse
from importlib import metadata

from ggml_nd.runtime import library
from ggml_nd.runtime.devices import devices, features


def run(_: argparse.Namespace) -> int:
    lib, vector_bytes = library.default(), library.bundled().ggml_nd_vector_bytes()
    print(f"ggml-nd   {metadata.version('ggml-nd')}")
    print(f"ggml      {lib.version_text}")
    print(f"library   {lib.location}")
    print(f"one-pass  {f'{8 * vector_bytes}-bit vectors' if vector_bytes else 'plain C'}")
    for device in devices(lib):
        print(f"device    {device.name}: {device.description}")
        if names := features(lib, device):
            print(f"          {' '.join(names)}")
    return 0
