"""The values of user-defined fields: how they are stored, and the texts by which `where` matches them."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

Fields = dict[str, Any]
"""Each value is a JSON value: a string, number, boolean, None, list or dict."""

_STORED_INTEGERS = range(-(1 << 63), 1 << 64)  # The range of msgpack.


def normalise_fields(fields: Mapping[str, object] | None) -> Fields:
    return {str(name): normalise_value(value) for name, value in (fields or {}).items()}


def normalise_value(value: object) -> Any:
    """Convert to a JSON value. NaN becomes None, and a value with no JSON type, such as a date, becomes its `str`."""
    if isinstance(value, (np.ndarray, np.bool_)):
        value = value.tolist()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value) if int(value) in _STORED_INTEGERS else str(value)
    if isinstance(value, (float, np.floating)) and not math.isinf(value):
        return None if math.isnan(value) else float(str(value))  # float32(0.1) is 0.1 only as text.
    if isinstance(value, Mapping):
        return normalise_fields(value)
    if isinstance(value, Iterable) and not isinstance(value, (str, bytes)):
        elements = [normalise_value(element) for element in value]
        return sorted(elements, key=str) if isinstance(value, (set, frozenset)) else elements
    return str(value)


def list_match_texts(value: Any) -> set[str]:
    """Return the texts of a normalised value. Two values match if they share one, so 7 matches "7", 7.0 and [7, 8]."""
    if isinstance(value, list):
        return set().union(*map(list_match_texts, value))
    if isinstance(value, bool):
        return {str(value), str(value).lower()}
    if isinstance(value, float) and value.is_integer():
        return {str(value), str(int(value))}
    return {str(value)}


def format_value(value: Any) -> str | None:
    """Return a normalised value as the label of a group. None and an empty list give None."""
    if isinstance(value, list):
        return ", ".join(map(str, value)) or None
    return None if value is None else str(value)
