"""Nested tables of settings, as TOML and JSON files hold them."""

from collections.abc import Mapping
from typing import Any


def merge_tables(
    *layers: Mapping[str, Any], join_lists: bool = False, keep_none: bool = False
) -> dict[str, Any]:
    """Merge `layers` recursively. A later value replaces an earlier one, unless it is None.

    With `join_lists`, a later list is appended to an earlier one. With `keep_none`, None is a
    value like any other.
    """
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            previous = merged.get(key)
            if isinstance(value, Mapping):
                base = previous if isinstance(previous, Mapping) else {}
                merged[key] = merge_tables(base, value, join_lists=join_lists, keep_none=keep_none)
            elif join_lists and isinstance(value, list) and isinstance(previous, list):
                merged[key] = previous + value
            elif keep_none or value is not None:
                merged[key] = value
    return merged
