"""ggml's devices, and a backend opened on one."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from dataclasses import dataclass
from functools import cache

from ggml_nd.calls.hazards import backend_of
from ggml_nd.errors import GgmlNdError
from ggml_nd.planner.options import MAX_THREADS, checked_threads
from ggml_nd.runtime.abi import DEVICE_CPU
from ggml_nd.runtime.library import Library, bundled

_MOST_DEFAULT_THREADS = 8  # more seldom help a copy, and each waits for the slowest after every node


@dataclass(frozen=True)
class Device:
    handle: int
    name: str
    description: str
    backend: str
    is_cpu: bool


class _Feature(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("value", ctypes.c_char_p))


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count(threads: int | None) -> int:
    if type(threads) is int and 1 <= threads <= MAX_THREADS:  # a quick way out, as small copies ask too
        return threads
    return min(available_cores(), _MOST_DEFAULT_THREADS) if threads is None else checked_threads(threads)


@cache
def devices(lib: Library) -> list[Device]:
    return [
        Device(
            handle,
            lib.ggml_backend_dev_name(handle).decode(),
            lib.ggml_backend_dev_description(handle).decode().strip(),
            backend_of(lib.ggml_backend_reg_name(lib.ggml_backend_dev_backend_reg(handle)).decode()),
            lib.ggml_backend_dev_type(handle) == DEVICE_CPU,
        )
        for handle in map(lib.ggml_backend_dev_get, range(lib.ggml_backend_dev_count()))
    ]


def find_device(lib: Library, name: str) -> Device:
    """By its own name, such as Vulkan0, or the first of a backend, such as vulkan."""
    for device in devices(lib):
        if str(name).strip().lower() in (device.name.lower(), device.backend.lower()):
            return device
    listed = ", ".join(device.name for device in devices(lib)) or "none"
    raise GgmlNdError(f"the ggml at {lib.location} has no device {name!r}; it has: {listed}")


def _extension(lib: Library, device: Device, name: bytes) -> int | None:
    address: int | None = lib.ggml_backend_reg_get_proc_address(lib.ggml_backend_dev_backend_reg(device.handle), name)
    return address


def features(lib: Library, device: Device) -> list[str]:
    """Instruction sets and build options."""
    address = _extension(lib, device, b"ggml_backend_get_features")
    if not address:
        return []
    entries = ctypes.CFUNCTYPE(ctypes.POINTER(_Feature), ctypes.c_void_p)(address)(
        lib.ggml_backend_dev_backend_reg(device.handle)
    )
    names: list[str] = []
    while entries[len(names)].name:
        names.append(entries[len(names)].name.decode())
    return names


class Backend:
    """With `threads=None`, a graph gets only as many of the default threads as its work repays."""

    def __init__(self, lib: Library, device: str, threads: int | None) -> None:
        self.lib, self.device, self.threads = lib, find_device(lib, device), thread_count(threads)
        self.handle: int = lib.ggml_backend_dev_init(self.device.handle, None)
        if not self.handle:
            raise GgmlNdError(f"ggml could not start the device {self.device.name}")
        weakref.finalize(self, lib.ggml_backend_free, self.handle).atexit = False
        self._lock = threading.Lock()  # a ggml backend has one work buffer
        self._chooses_threads = False
        if setter := _extension(lib, self.device, b"ggml_backend_set_n_threads"):
            self._set_threads = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)(setter)
            self._set_threads(self.handle, self.threads)
            self._chooses_threads = threads is None and self.threads > 1

    def accelerate(self, graph: int, exact: bool = True) -> int:
        """`ggml_nd_accelerate` or its inexact twin, before allocating. Another ggml's graph stays as it is."""
        if not self.device.is_cpu or self.lib is not bundled():
            return 0
        return int((self.lib.ggml_nd_accelerate_graph if exact else self.lib.ggml_nd_accelerate_graph_inexact)(graph))

    def threads_for(self, graph: int) -> int:
        if not self._chooses_threads:
            return self.threads
        return int(bundled().ggml_nd_host_threads(self.lib.host, graph, self.threads))

    def compute(self, graph: int) -> None:
        with self._lock:
            if self._chooses_threads:
                self._set_threads(self.handle, self.threads_for(graph))
            status = self.lib.ggml_backend_graph_compute(self.handle, graph)
        if status:
            raise GgmlNdError(f"{self.device.name} failed to compute the graph, with status {status}")
