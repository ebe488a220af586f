"""The two decorators through which every numba function is compiled, and the cache of their machine code.

The cache is content-addressed: an entry's file name is the digest of the kernel's inputs (see `kernel_digest`). An
entry is therefore never stale, and any number of processes and releases can share one directory.
"""

import functools
import logging
import os
import pickle
import uuid
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
import xxhash
from llvmlite import binding as llvm

from smallobjdb import __version__
from smallobjdb.errors import Notice
from smallobjdb.kernel_digest import compute_digest
from smallobjdb.progress import compilation_listeners

# Fast math without the assumption of finite values: unknown times are NaN, and searches start from infinity.
_OPTIONS: dict[str, Any] = {"fastmath": {"nsz", "arcp", "contract", "afn", "reassoc"}, "error_model": "numpy"}
# A kernel that calls another always inlines it. Otherwise two builds of the callee could exist, which add floats in
# different orders, and results would depend on which of them the cache held.
_OPTIONS["forceinline"] = True

_ENTRY_FORMAT = 1
_CHECKSUM_BYTES = 16
_MAX_CACHE_BYTES = 256 << 20  # Several releases fit; beyond this, the least recently used entries are evicted.
_USE_PUBLIC_CACHE = b"public"  # The payload of an entry whose machine code is in numba's public cache.

_log = logging.getLogger(__name__)

# A fork waits for any compilation or cache load. Otherwise the child would inherit numba's lock without its owner.
with suppress(ImportError):  # The module is private.
    from numba.core.compiler_lock import global_compiler_lock as _lock

    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _list_cache_directories() -> list[Path]:
    """All are read, and the first writable one is written."""
    if configured := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(configured, "smallobjdb-kernels")]
    directories = [Path(__file__).parent / "__pycache__" / "kernels"]
    with suppress(RuntimeError):  # The user has no home directory.
        directories.append(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "smallobjdb-kernels"))
    return directories


def _read_entry(digest: str) -> bytes | None:
    """The entry's payload, or None if it is missing or fails its checksum."""
    for directory in _list_cache_directories():
        with suppress(OSError):
            content = (directory / digest).read_bytes()
            if xxhash.xxh3_128_digest(payload := content[_CHECKSUM_BYTES:]) == content[:_CHECKSUM_BYTES]:
                with suppress(OSError):  # The directory is read-only.
                    os.utime(directory / digest)
                return payload
    return None


def _write_entry(digest: str, payload: bytes) -> None:
    for directory in _list_cache_directories():
        temporary_path = directory / f"{digest}.{uuid.uuid4().hex}.tmp"
        try:
            directory.mkdir(parents=True, exist_ok=True)
            temporary_path.write_bytes(xxhash.xxh3_128_digest(payload) + payload)
            temporary_path.replace(directory / digest)
        except OSError:
            with suppress(OSError):
                temporary_path.unlink()
        else:
            _evict_entries(directory)
            return
    _warn_of_unwritable_cache()


def _evict_entries(directory: Path) -> None:
    with suppress(OSError):  # Another process is writing or evicting; the next write tries again.
        total_bytes = 0
        for entry in sorted(os.scandir(directory), key=lambda entry: -entry.stat().st_mtime):
            total_bytes += entry.stat().st_size
            if total_bytes > _MAX_CACHE_BYTES:
                Path(entry).unlink()


@functools.cache
def _warn_of_unwritable_cache() -> None:
    message = "The kernel cache cannot be written, so every run recompiles; set NUMBA_CACHE_DIR to a writable path."
    warnings.warn(message, Notice, 1)


@functools.cache
def _register_runtime_symbols() -> None:
    """Give the linker numba's memory functions. numba's own loader imports the whole compiler and SciPy to do it."""
    from numba.core.runtime._nrt_python import c_helpers

    for name, address in c_helpers.items():
        llvm.add_symbol(name if name.startswith("_") else f"NRT_{name}", address)


def _serialize_result(compiled: Any) -> bytes:
    """Omits the environments of numba's helpers, which only object mode uses. Loading one may import SciPy."""
    from numba.core.serialize import dumps

    if compiled.library.has_dynamic_globals:
        raise ValueError("The machine code embeds addresses of this process.")
    return dumps((type(compiled), *compiled._reduce()[:-1], ()))


def _deserialize_result(payload: bytes, context: Any) -> Any:
    """numba parses a kernel's bitcode only to list its symbols, so it gets a stub that names the entry point."""
    _register_runtime_symbols()
    result_class, (name, kind, (machine_code, bitcode)), descriptor, *rest = pickle.loads(payload)
    stub = llvm.parse_assembly(f'define void @"{descriptor.llvm_cpython_wrapper_name}"() {{ ret void }}')
    compiled = result_class._rebuild(context, (name, kind, (machine_code, stub.as_bitcode())), descriptor, *rest)
    # The real bitcode is linked into any caller that has to be compiled.
    assert callable(compiled.library._get_module_for_linking)
    compiled.library._get_module_for_linking = functools.cache(lambda: llvm.parse_bitcode(bitcode))
    return compiled


class _KernelCache:
    """Replaces a dispatcher's cache. An entry that numba's private API cannot save or load goes to its public cache."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher, self._null_cache = dispatcher, dispatcher._cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._null_cache, name)

    def load_overload(self, signature: Any, context: Any) -> Any:
        compiled, digest = None, self._compute_key(signature)
        payload = _read_entry(digest)
        if payload and payload != _USE_PUBLIC_CACHE:
            try:
                compiled = _deserialize_result(payload, context)
            except Exception:
                _log.debug("Cannot load the cache entry %s.", digest, exc_info=True)
                _write_entry(digest, payload := _USE_PUBLIC_CACHE)
        if payload == _USE_PUBLIC_CACHE:
            with suppress(Exception):  # A corrupt file is a cache miss.
                compiled = self._open_public_cache(digest).load_overload(signature, context)
        if compiled is None:
            _log.debug("Compiling %s.%s.", self._dispatcher.__module__, self._dispatcher.__name__)
            for listener in compilation_listeners:
                listener()
        return compiled

    def save_overload(self, signature: Any, compiled: Any) -> None:
        digest = self._compute_key(signature)
        if _read_entry(digest) != _USE_PUBLIC_CACHE:
            try:
                return _write_entry(digest, _serialize_result(compiled))
            except Exception:
                _log.debug("Cannot save the cache entry %s.", digest, exc_info=True)
                _write_entry(digest, _USE_PUBLIC_CACHE)
        try:
            public_cache = self._open_public_cache(digest)
            public_cache.flush()  # Its index may be corrupt.
            public_cache.save_overload(signature, compiled)
        except OSError, RuntimeError:
            _warn_of_unwritable_cache()

    def _compute_key(self, signature: Any) -> str:
        cpu = self._dispatcher.targetctx.codegen().magic_tuple()
        options = [os.environ.get(name) for name in ("NUMBA_BOUNDSCHECK", "NUMBA_OPT", "NUMBA_DEBUGINFO")]
        return compute_digest(_ENTRY_FORMAT, cpu, options, self._dispatcher, getattr(signature, "args", signature))

    def _open_public_cache(self, digest: str) -> Any:
        """numba checks only the kernel's own source file, so `digest` goes into the name of its cache files."""
        function = self._dispatcher.py_func
        alias = type(function)(function.__code__, function.__globals__, closure=function.__closure__)
        alias.__qualname__ = f"{function.__name__}_{digest}"
        return cast(Any, numba.njit(cache=True)(alias))._cache


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile to machine code that releases the GIL, and cache that on disk."""
    dispatcher = cast(Any, numba.njit(nogil=True, **_OPTIONS)(function))
    try:
        assert dispatcher._cache.load_overload and dispatcher._cache.save_overload
        assert dispatcher.targetctx.codegen().magic_tuple
        dispatcher._cache = _KernelCache(dispatcher)
    except AttributeError:  # numba's hook has changed. The version in the name invalidates its files on an upgrade.
        function.__qualname__ += f"_{__version__.replace('.', '_')}"
        return cast(F, numba.njit(nogil=True, cache=True, **_OPTIONS)(function))
    return cast(F, dispatcher)


def inline[F: Callable[..., Any]](function: F) -> F:
    """Compile a helper into each kernel that calls it."""
    return cast(F, numba.njit(inline="always", **_OPTIONS)(function))
