"""Short names for the branches of a sweep. Directories, JSON, CSV and options keep the full names."""

import re
from collections import Counter
from collections.abc import Sequence

from plantcompress.formats.report import CONTROL_SUFFIX, ModelResult

SEPARATOR = "--"
INITIALIZATION_NAMES = {"true": "pretrained", "false": "scratch"}


def create_display_names(models: Sequence[ModelResult]) -> dict[str, str]:
    """Return a unique display name for each model name.

    "student--arch-resnet18.a1_in1k--pretrained-false" becomes "student (resnet18, scratch)".
    """
    full_names = [model.name for model in models]
    architectures = {
        setting.removeprefix("arch-")
        for name in full_names
        for setting in name.split(SEPARATOR)[1:]
        if setting.startswith("arch-")
    }
    names = {name: _format_branch_name(name, architectures) for name in full_names}
    counts = Counter(names.values())
    return {full_name: name if counts[name] == 1 else full_name for full_name, name in names.items()}


def remove_weights_tag(arch: str) -> str:
    """Return `arch` without timm's tag: "resnet18.a1_in1k" gives "resnet18"."""
    return re.sub(r"\.[a-z]\w*$", "", arch)


def _format_branch_name(name: str, architectures: set[str]) -> str:
    if SEPARATOR not in name.removesuffix(CONTROL_SUFFIX):
        return name
    stage_name, *settings = name.split(SEPARATOR)
    return f"{stage_name} ({', '.join(_format_setting(setting, architectures) for setting in settings)})"


def _format_setting(setting: str, architectures: set[str]) -> str:
    key, _, value = setting.partition("-")
    if key == "arch":
        return _shorten_architecture(value, architectures - {value})
    if key == "pretrained" and value in INITIALIZATION_NAMES:
        return INITIALIZATION_NAMES[value]
    return f"{key} {value}".strip()


def _shorten_architecture(arch: str, others: set[str]) -> str:
    """Return the shortest prefix of whole words that none of `others` starts with."""
    prefixes = (arch[: boundary.start()] for boundary in re.finditer(r"[._]", arch))
    return next(
        (prefix for prefix in prefixes if not any(other.startswith(prefix) for other in others)), arch
    )
