"""Compile entry points, with a disk cache whose faults cost only the time to compile again."""

import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile

__all__ = ["entry"]

# Numba checks only an entry point's own file for changes, and these shape its code too.
_CALLED = "cache", "simd", "tiles", "gaussians", "columns", "terms", "../chains/messages"
_SOURCES = ((Path(__file__).parent / f"{name}.py").read_bytes() for name in _CALLED)
_DIGEST = zlib.crc32(b"".join(_SOURCES))


class _CheckedFiles(IndexDataCacheFile):
    """One function's index and machine code. A file that is damaged counts as absent.

    Numba has no checksum, and writes the index first: after a failed write, that may name the
    code of another signature or source. So the checksum covers what the code is for, too.
    """

    def _checksum(self, key: Any, code: bytes) -> int:
        return zlib.crc32(repr((self._version, self._source_stamp, key)).encode() + code)

    def _load_index(self) -> dict[Any, str]:
        with suppress(Exception):  # unpickling damaged bytes may raise anything
            return super()._load_index()
        return {}

    def load(self, key: Any) -> Any:
        with suppress(Exception):
            checksum, code = super().load(key)
            if checksum == self._checksum(key, code):
                return pickle.loads(code)
        return None

    def save(self, key: Any, data: Any) -> None:
        code = self._dump(data)
        super().save(key, (self._checksum(key, code), code))


class _Cache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp(), _DIGEST
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # the folder is full, or no longer writable
            super().save_overload(signature, compiled)


def entry(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit` for a kernel that Python calls."""

    def compiled(function: Callable[..., Any]) -> Any:
        result = numba.njit(
            function, nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options
        )
        with suppress(RuntimeError):  # no folder is writable
            result._cache = _Cache(function)
        return result

    return compiled
