"""Writes GGUF files with the gguf package, and asks ggml whether it loads one."""

import ctypes

import gguf
import numpy as np
from support import numbered

from ggml_nd.runtime import library

Q8_0, Q4_K = gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.Q4_K
CONV = numbered((4, 3, 2, 5, 7))


class InitParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("ctx", ctypes.c_void_p))


def ggml_loads(path):
    lib, data = library.bundled(), ctypes.c_void_p()
    read = lib.function("gguf_init_from_file", ctypes.c_void_p, ctypes.c_char_p, InitParams)
    handle = read(bytes(path), InitParams(False, ctypes.addressof(data)))
    if handle:
        lib.function("gguf_free", None, ctypes.c_void_p)(handle)
        lib.ggml_free(data)
    return bool(handle)


def written(path, fill, **options):
    writer = gguf.GGUFWriter(path, "test", **options)
    fill(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantized(kind, rows, columns):
    block, size = gguf.GGML_QUANT_SIZES[kind]
    return np.random.default_rng(0).integers(0, 0x70, (rows, columns // block * size), np.uint8)  # finite scales
