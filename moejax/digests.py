"""Short names for content: of plain data, arrays, files and functions. None depends on where the content is kept.

They guard against mistakes, not against forgery, so arrays and files use XXH3, which runs at the speed of memory.
"""

import hashlib
import json
import os
import re
import secrets
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax.extend.core import Literal

from moejax.errors import CheckpointError
from moejax.jax_settings import numpy_rules
from moejax.paths import cache_folder

_of_jax_arrays: dict[int, str] = {}  # cached by id, since they are immutable and may have to come from a device


def digest(facts: Any) -> str:
    """Hashes JSON data, in which arrays may stand for lists."""
    text = json.dumps(facts, sort_keys=True, default=lambda value: np.asarray(value).tolist())
    return hashlib.sha256(text.encode()).hexdigest()


def unusual_fields(settings: Any) -> dict[str, Any]:
    """Returns the fields of a dataclass that are not at their defaults, so that a new field changes no digest."""
    usual = {f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in fields(settings)}
    unusual = {name: value for name in usual if (value := getattr(settings, name)) != usual[name]}
    return {name: unusual_fields(value) if is_dataclass(value) else value for name, value in unusual.items()}


def bytes_digest(array: np.ndarray) -> bytes:
    """Hashes an array's bytes to sixteen bytes, without holding the GIL."""
    return xxhash.xxh3_128_digest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def array_digest(array: Any) -> str:
    """Hashes an array's dtype, shape and values. A tracer has no values, so it gets a random digest."""
    if isinstance(array, jax.core.Tracer):
        return secrets.token_hex(16)
    if not isinstance(array, jax.Array):
        values = np.asarray(array)
        return f"{values.dtype}{values.shape}{bytes_digest(values).hex()}"
    if id(array) not in _of_jax_arrays:
        is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
        _of_jax_arrays[id(array)] = array_digest(np.asarray(jax.random.key_data(array) if is_key else array))
        weakref.finalize(array, _of_jax_arrays.pop, id(array))
    return _of_jax_arrays[id(array)]


def _constants(part: Any) -> Iterator[Any]:
    """Yields the constants of a jaxpr and of those nested in it, since its text shows only the scalars."""
    if isinstance(part, tuple | list):
        for each in part:
            yield from _constants(each)
    elif isinstance(part, Literal):
        yield part.val
    elif hasattr(part, "eqns"):
        yield from getattr(part, "consts", ())
        yield from _constants(getattr(part, "jaxpr", part).outvars)
        for equation in part.eqns:
            yield from _constants([*equation.invars, *equation.params.values()])


class Computation(NamedTuple):
    digest: str
    is_opaque: bool  # it calls back into Python for values, which its digest then does not cover


def _traced(function: Callable[..., Any], *operands: Any) -> tuple[str, list[str]]:
    jaxpr = jax.make_jaxpr(lambda *operands: function(*operands))(*operands)  # a new function, or JAX would remember
    without_places = re.sub(r" at 0x[0-9a-f]+|\w+Device\(id=[^)]*\)", "", str(jaxpr))
    return without_places, list(map(array_digest, _constants(jaxpr)))


@numpy_rules()
def computation_of(function: Callable[..., Any], *operands: Any) -> Computation:
    """What a function computes, as it is now, from operands of these shapes.

    It is taken from the function's trace, so it covers every variable and helper that the function uses, and not its
    name or its place. Another version of JAX may trace it differently.
    """

    def gradient(*operands: Any) -> Any:
        results, backward = jax.vjp(function, *operands)
        return backward(results)

    text, constants = _traced(function, *operands)
    facts = [text, constants]
    if re.search("custom_[jv][vj]p", text):  # whose rules the trace only names
        with suppress(Exception):  # then no gradient can depend on them
            facts += _traced(gradient, *operands)
    return Computation(digest(facts), bool(re.search("(pure|io)_callback", text)))


def code_digest(function: Callable[..., Any]) -> str:
    """For Python that cannot be traced. It covers the function's own body, and nothing that it calls or closes over.

    Another version of Python may compile that differently.
    """

    def facts(value: Any) -> Any:
        if isinstance(value, CodeType):
            return [value.co_code.hex(), value.co_names, *map(facts, value.co_consts)]
        return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

    while isinstance(function, partial):
        function = function.func
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return digest(facts(code))


def shapes_of(arrays: Any) -> Any:
    """Returns the shapes and dtypes of a tree of arrays, without their devices, for `computation_of`."""
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arrays)


# A digest of every byte of some files, which moving or copying them leaves as it is.

_SEGMENT = 64 << 20  # what one thread hashes. Changing it changes the digests of large files
_BUFFER = 1 << 19  # small enough to stay in the processor's cache
_LEAST_REMEMBERED = 64 << 20


def _segment_digest(path: Path, start: int) -> str:
    summary, buffer, left = xxhash.xxh3_128(), memoryview(bytearray(_BUFFER)), _SEGMENT
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while left and (count := file.readinto(buffer[:left])):
            summary.update(buffer[:count])
            left -= count
    return summary.hexdigest()


def _read_digest(paths: Sequence[Path], sizes: Sequence[int]) -> str:
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        pending = [
            [pool.submit(_segment_digest, path, start) for start in range(0, size, _SEGMENT)]
            for path, size in zip(paths, sizes, strict=True)
        ]
    return digest([[segment.result() for segment in file] for file in pending])


def files_identity(paths: Sequence[Path]) -> dict[str, object]:
    """Large files are read once: their digest is remembered until the file system shows any change to them.

    That includes the time of their last change of status, which no program can set back.
    """
    try:
        stats = [path.stat() for path in paths]
        sizes = [stat.st_size for stat in stats]
        stamps = [
            [os.path.realpath(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
            for path, stat in zip(paths, stats, strict=True)
        ]
        note, found = cache_folder("digests") / digest(stamps), ""
        with suppress(OSError, UnicodeError):
            found = note.read_text()
        if len(found) != len(note.name):  # absent, or half written
            found = _read_digest(paths, sizes)
            if sum(sizes) >= _LEAST_REMEMBERED:
                with suppress(OSError):  # they will only be read again
                    note.parent.mkdir(parents=True, exist_ok=True)
                    note.write_text(found)
    except OSError as error:
        raise CheckpointError(f"{error.filename}: {error.strerror}") from error
    return {"bytes": sum(sizes), "digest": found}
