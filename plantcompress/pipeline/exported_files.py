"""The paths that `export` writes, and how it recognizes the files of an earlier export."""

import json
from pathlib import Path
from xml.etree import ElementTree

from plantcompress.errors import InputError
from plantcompress.evaluation.backends.base import create_backend
from plantcompress.inference.litert_session import TFLITE_SUFFIX, format_labels, read_tflite_classes
from plantcompress.targets import TARGETS

XML_SUFFIX = ".xml"
WEIGHTS_SUFFIX = ".bin"
LABELS_SUFFIX = ".labels.txt"


def is_directory_format(to: str) -> bool:
    """Return whether the format `to` is files of fixed names. The others are one file and its sidecars."""
    return to != "openvino" and TARGETS[to].runtime != "litert"


def list_output_files(out: Path, to: str) -> list[Path]:
    """Return the files of the format `to`: the main file first, and any labels file last.

    `out` is a directory or, unless `is_directory_format(to)`, the main file.
    """
    if is_directory_format(to):
        files = [out / name for name in TARGETS[to].file_names]
        if out.is_file() or out.suffix.lower() in {file.suffix for file in files}:
            raise InputError(f"--out {out} names a file, but --to {to} writes several. Pass a directory.")
        return files

    suffix = XML_SUFFIX if to == "openvino" else TFLITE_SUFFIX
    is_file_name = out.suffix.lower() == suffix
    if out.is_file() and not is_file_name:
        raise InputError(
            f"--out {out} is an existing file. Pass a directory, or a file that ends in {suffix}."
        )
    main_file = out if is_file_name else out / f"model{suffix}"
    sidecar_suffixes = (WEIGHTS_SUFFIX, LABELS_SUFFIX) if to == "openvino" else (LABELS_SUFFIX,)
    return [main_file, *(main_file.with_suffix(suffix) for suffix in sidecar_suffixes)]


def is_exported_file(file: Path, to: str, classes: list[str]) -> bool:
    """Return whether `export` wrote `file` for the format `to`. `classes` are the exported model's.

    A labels file must list `classes` or those of a model beside it, so that an edited one is kept.
    """
    if file.name.endswith(LABELS_SUFFIX):
        stem = file.name.removesuffix(LABELS_SUFFIX)
        tflite_classes = read_tflite_classes(file.with_name(stem + TFLITE_SUFFIX))
        openvino_classes = _read_openvino_classes(file.with_name(stem + XML_SUFFIX))
        class_lists = (classes, tflite_classes, openvino_classes)
        return file.read_bytes() in [format_labels(names).encode() for names in class_lists]
    if to != "openvino":
        return create_backend(TARGETS[to]).is_exported_file(file)
    xml_file = file.with_suffix(XML_SUFFIX) if file.suffix == WEIGHTS_SUFFIX else file
    return bool(_read_openvino_classes(xml_file))


def _read_openvino_classes(file: Path) -> list[str]:
    """Return the classes of an exported .xml file, or [] if `file` is missing or is not one."""
    try:
        element = ElementTree.parse(file).find("rt_info/framework/classes")
        return [] if element is None else list(json.loads(element.get("value", "[]")))
    except OSError, ValueError, TypeError, ElementTree.ParseError:
        return []
