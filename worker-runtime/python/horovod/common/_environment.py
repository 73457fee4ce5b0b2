"""Reads settings from the environment."""

import os

_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off", "")


def flag(name: str, default: bool = False) -> bool:
    """The boolean in the variable `name`, or `default` if that is not set. An empty variable is false."""
    if name not in os.environ:
        return default
    text = os.environ[name].strip()
    if text.lower() not in _TRUE + _FALSE:
        raise ValueError(f"{name} must be 1, true, yes or on, or else 0, false, no or off, not {text!r}.")
    return text.lower() in _TRUE
