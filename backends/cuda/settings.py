"""Environment variables that are on or off."""

from __future__ import annotations

import os

from rnnx.backends.errors import SettingError

_WORDS = {"1": True, "true": True, "on": True, "yes": True, "0": False, "false": False, "off": False, "no": False}


def switch(name: str, default: bool) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value and value not in _WORDS:
        raise SettingError(f"{name} must be 0 or 1, or unset; got {value!r}.")
    return _WORDS.get(value, default)
