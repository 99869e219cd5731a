"""The code that the bundled backends consist of, found without importing it."""

import functools
import hashlib
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from difftest import __version__
from difftest.cache.fingerprints import code_digest, digest, findable, stamp

_OURS = ("difftest", "difftest_backends")
# Any of these may be a source checkout, outside the folders of installed packages.
_LIBRARIES = (
    *("torch", "functorch", "torchgen", "triton", "numpy", "sympy"),
    *("jax", "jaxlib", "jax_plugins", "ml_dtypes", "onnx", "onnx_ir", "onnxruntime", "onnxscript"),
    *("openvino", "iree", "tvm", "tvm_ffi"),
)
_SYSTEM_LIBRARIES = "/etc/ld.so.cache"


def _places(name: str) -> list[str]:
    spec = importlib.util.find_spec(name)
    return [] if spec is None else list(spec.submodule_search_locations or filter(None, [spec.origin]))


def build() -> str:
    """difftest's version, with a hash of its code and of its adapters', which tells edited checkouts apart."""
    total = hashlib.sha256()
    for package in (place for name in _OURS for place in _places(name)):
        for path in sorted(Path(package).rglob("*.py")):
            total.update(path.read_bytes())
    return f"{__version__}+{total.hexdigest()[:10]}"


def _is_within(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(folder + os.sep) for folder in folders)


@functools.cache
def _roots() -> list[str]:
    """The folders of installed packages, and the checkouts of libraries."""
    sites = [folder for folder in (*site.getsitepackages(), site.getusersitepackages()) if os.path.isdir(folder)]
    sites += [folder for folder in sys.path if os.path.basename(folder) in ("site-packages", "dist-packages")]
    places = (place for name in _LIBRARIES for place in _places(name))
    return sorted({*sites, *(place for place in places if not _is_within(place, sites))})


def state() -> str:
    """It changes with anything that is installed, and with any module that could newly be imported in its place."""
    hooks = [*_places("sitecustomize"), *_places("usercustomize")]
    files = [stamp(path) for path in (*_roots(), *hooks, os.path.realpath(sys.executable), _SYSTEM_LIBRARIES)]
    return digest(build(), files, [(folder, findable(folder or ".")) for folder in sys.path])


def other_modules() -> dict[str, str]:
    """The file of each module in this process that `state` does not cover, and that is not Python's own."""
    known = [*_roots(), sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib")]
    known += [place for name in _OURS for place in _places(name)]
    # A lazy module would load itself if it were asked.
    spaces = {n: object.__getattribute__(m, "__dict__") for n, m in sys.modules.copy().items() if type(m) is ModuleType}
    paths = {name: space.get("__file__") for name, space in spaces.items() if name != "__main__"}
    return {
        name: path
        for name, path in paths.items()
        if isinstance(path, str) and not _is_within(path, known) and os.path.isfile(path)
    }


def code_of_libraries(names: Iterable[str]) -> dict[str, str]:
    """For those of the names that are a bundled backend's libraries."""
    return {name: digest(list(map(code_digest, _places(name))))[:12] for name in names if name in _LIBRARIES}
