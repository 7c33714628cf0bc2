"""Format Python values as C99 literals and initializers."""

import string
import textwrap
from collections.abc import Iterable, Mapping
from itertools import batched
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plantcompress.errors import InputError

LINE_WIDTH = 110
INDENT = "    "
# All other bytes are escaped, so no name can end a literal, or form a trigraph or a comment.
UNESCAPED_BYTES = frozenset((string.ascii_letters + string.digits + " _-+,.:;()[]'&").encode())


def format_string(text: str) -> str:
    """Return a string literal of the UTF-8 bytes of `text`. Octal escapes have a fixed length."""
    content = text.encode(errors="replace")
    return '"' + "".join(chr(byte) if byte in UNESCAPED_BYTES else f"\\{byte:03o}" for byte in content) + '"'


def format_float(value: float) -> str:
    """Return the shortest literal that is exactly `value` as float32."""
    if not np.isfinite(value):
        raise InputError(f"The model contains the parameter value {value}, which is not finite.")
    return np.format_float_scientific(np.float32(value), trim="0") + "f"


def format_array(values: NDArray[Any]) -> str:
    """Return the initializer of a flat array of `values`."""
    return _format_block(_format_numbers(values.ravel()), values_per_line=16)


def format_structs(rows: NDArray[Any]) -> str:
    """Return the initializer of an array of structs, one for each of `rows` (structs, members)."""
    return _format_block(("{" + ", ".join(_format_numbers(row)) + "}" for row in rows), values_per_line=3)


def format_fields(fields: Mapping[str, object]) -> str:
    """Return a designated initializer. Each value is an integer or a C expression."""
    initializer = "{" + ", ".join(f".{name}={value}" for name, value in fields.items()) + "}"
    lines = textwrap.wrap(initializer, LINE_WIDTH - 7 * len(INDENT), break_long_words=False)
    return f"\n{2 * INDENT}".join(lines).replace("=", " = ")


def _format_numbers(values: NDArray[Any]) -> Iterable[str]:
    return map(format_float if values.dtype.kind == "f" else str, values.tolist())


def _format_block(items: Iterable[str], values_per_line: int) -> str:
    lines = [INDENT + ", ".join(line_items) for line_items in batched(items, values_per_line, strict=False)]
    return "{\n" + ",\n".join(lines) + "\n}"
