"""The exceptions that report invalid input, and the functions that build their messages."""

import importlib
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

MAX_LISTED_CHOICES = 40
MAX_QUOTED_CHARACTERS = 300


class InputError(Exception):
    """An error that the user can correct. The message names the file, the key and the fix."""


class WeightsDownloadError(InputError):
    """Pretrained weights could not be downloaded."""


class InfeasibleBudgetError(InputError):
    """No pruning ratio brings the model within its budget."""


def suggest_match(value: object, choices: Iterable[str]) -> str:
    """Return a sentence that names the choice closest to `value`.

    Without a close match, the sentence lists `choices`, or is empty if there are too many to list.
    """
    choices = list(choices)
    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(str(value).lower(), choices_by_lowercase, n=1)
    if matches:
        return f'Did you mean "{choices_by_lowercase[matches[0]]}"?'
    if 0 < len(choices) <= MAX_LISTED_CHOICES:
        return f"Choose from: {', '.join(choices)}."
    return ""


def check_classes_known(classes: list[str], known_classes: list[str], owner: str, fix: str = "") -> None:
    """Raise `InputError` unless all `classes` are in `known_classes`, the classes of `owner`."""
    unknown_classes = set(classes) - set(known_classes)
    if not unknown_classes:
        return
    class_name = min(unknown_classes)
    sentences = [f'{owner} has no class "{class_name}".', fix, suggest_match(class_name, known_classes)]
    raise InputError(" ".join(sentence for sentence in sentences if sentence))


def get_first_line(error: BaseException) -> str:
    """Return the truncated first line of `error`'s message, or its type name if the message is empty."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return lines[0][:MAX_QUOTED_CHARACTERS]


def import_extra(module: str, extra: str) -> Any:
    """Import the optional dependency `module`, or raise an `InputError` on how to install `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError:
        # Only uv applies the overrides in pyproject.toml that litert-torch needs.
        installer = "uv pip" if extra == "litert-torch" else "pip"
        raise InputError(
            f'The module "{module}" requires the extra "{extra}". '
            f"In the source directory, run: {installer} install '.[{extra}]'"
        ) from None
