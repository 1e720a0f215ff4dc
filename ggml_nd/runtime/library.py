"""Finding and loading a ggml, and its functions by their C names. Nothing is loaded before first use."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from ggml_nd.calls.faults import Version
from ggml_nd.calls.hazards import parse_version
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime.abi import HOST_FUNCTIONS, SIGNATURES

VARIABLE = "GGML_ND_LIBRARY"
_OLDEST = "ggml-nd needs ggml from July 2025 or later"
_CORE = ("libggml-base", "libggml-cpu", "libggml")


class Library:
    """One ggml, which may be split over several files."""

    def __init__(self, parts: Sequence[Any], location: str) -> None:
        self._parts, self.location = parts, location
        self.binding: Any = None  # the module whose pointer types its user holds
        self._functions: dict[tuple[Any, ...], Any] = {}

    def address(self, name: str) -> int:
        for part in self._parts:
            if (function := getattr(part, name, None)) is not None:
                return ctypes.cast(function, ctypes.c_void_p).value or 0
        raise GgmlNdError(f"the ggml at {self.location} has no {name}: it is too old or incomplete; {_OLDEST}")

    def function(self, name: str, result: Any, *parameters: Any) -> Any:
        """A function object of our own, so that the types set by another binding of this library stay as they are."""
        key = (name, *parameters)
        if key not in self._functions:
            self._functions[key] = ctypes.CFUNCTYPE(result, *parameters)(self.address(name))
        return self._functions[key]

    def __getattr__(self, name: str) -> Any:
        if name not in SIGNATURES:
            raise AttributeError(name)
        function = self.function(name, *SIGNATURES[name])
        setattr(self, name, function)
        return function

    @cached_property
    def host(self) -> ctypes.Array[ctypes.c_void_p]:
        """What our C calls in order to work on this ggml's graphs."""
        return (ctypes.c_void_p * len(HOST_FUNCTIONS))(*map(self.address, HOST_FUNCTIONS))

    @cached_property
    def version_text(self) -> str:
        return str(self.ggml_version().decode())

    @cached_property
    def version(self) -> Version:
        return parse_version(self.version_text)


def bundled_folder() -> Path:
    # Python started in a checkout imports the source tree, while the built library lies in the installed package.
    roots = [Path(__file__).parents[2], *map(Path, sys.path)]
    for folder in (root / "ggml_nd" / "runtime" / "lib" for root in roots):
        if any(folder.glob("libggml_nd_native.*")):
            return folder
    raise GgmlNdError(
        "ggml-nd's library has not been built. Run `pip install .` in the checkout; it needs a C++ compiler."
    )


def _open(path: Path, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path), mode)
    except OSError as error:
        raise GgmlNdError(f"cannot load {path}: {error}. Rebuild or reinstall it for this machine.") from None


@cache
def bundled() -> Library:
    path = next(bundled_folder().glob("libggml_nd_native.*"))
    return Library([_open(path)], str(path))


@cache
def from_folder(folder: Path) -> Library:
    """A user's own libraries, with their plug-in backends."""
    files: dict[str, Path] = {}
    for path in sorted([*folder.glob("libggml*.so*"), *folder.glob("libggml*.dylib")], key=lambda p: len(p.name)):
        files.setdefault(path.name.split(".")[0], path)
    if "libggml" not in files:
        raise GgmlNdError(
            f"{folder} holds no libggml.so or libggml.dylib; name the folder that does, in lib= or {VARIABLE}"
        )
    # ggml-python loads its ggml globally, and would otherwise capture the calls between these libraries.
    mode = ctypes.RTLD_LOCAL | getattr(os, "RTLD_DEEPBIND", 0)
    library = Library([_open(files.pop(name), mode) for name in _CORE if name in files], str(folder))
    library.ggml_version()
    for plug_in in files.values():
        try:
            _open(plug_in, mode)
        except GgmlNdError:
            continue  # such as CUDA's without a driver, which ggml passes over too
    if library.ggml_backend_reg_count() == 0:
        library.ggml_backend_load_all_from_path(os.fsencode(folder))
    return library


def default() -> Library:
    folder = os.environ.get(VARIABLE)
    return from_folder(Path(folder).expanduser().resolve()) if folder else bundled()


@cache
def _borrowed(handle: Any) -> Library:
    library = Library([handle], getattr(handle, "_name", None) or "lib")
    library.ggml_version()
    return library


def owner_of(pointer: Any) -> Library | None:
    """The ggml of the binding that made this pointer, if its type tells."""
    module = sys.modules.get(getattr(getattr(pointer, "_type_", None), "__module__", ""))
    return resolve(module) if hasattr(module, "ggml_init") and hasattr(module, "lib") else None


def require_sole_ggml(taker: str) -> None:
    """A bare address does not say which ggml it belongs to."""
    if hasattr(sys.modules.get("ggml"), "ggml_init"):
        raise GgmlNdError(
            f"ggml-python is loaded, and nodes must be made by the ggml that runs them: pass lib=ggml to {taker}"
        )


def resolve(lib: Any, pointer: Any = None) -> Library:
    """The ggml that `lib` stands for: ggml-python's module, a ctypes library, or a folder."""
    if lib is None:
        # Nodes made by our ggml would mean other ops to the one that owns this pointer.
        owner = owner_of(pointer)
        if owner is None and pointer is not None:
            require_sole_ggml("build")
        return owner or default()
    if isinstance(lib, Library):
        return lib
    if isinstance(lib, str | os.PathLike):
        return from_folder(Path(lib).expanduser().resolve())
    handle = getattr(lib, "lib", lib)
    if not isinstance(getattr(handle, "ggml_init", None), ctypes._CFuncPtr):  # type: ignore[attr-defined]
        raise GgmlNdError(f"lib must be ggml-python's module, a ctypes library or a folder, not {lib!r}")
    library = _borrowed(handle)
    if isinstance(lib, ModuleType):
        library.binding, library.location = lib, str(Path(lib.__file__ or "").parent)
    return library
