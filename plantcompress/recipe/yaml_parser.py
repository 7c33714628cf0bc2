"""Parse YAML into mappings that record each key's source location, and validate them against a spec."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.scalarbool import ScalarBoolean

from plantcompress.errors import InputError, get_first_line, suggest_match
from plantcompress.recipe.schema import CheckSpec, DataSpec, ExtraTestSpec, get_spec_fields

MAX_FILE_BYTES = 256_000
MAX_VALUE_COUNT = 50_000
MAX_QUOTED_VALUE_LENGTH = 60
NESTED_SPECS: dict[str, type[BaseModel]] = {
    "data": DataSpec,
    "check": CheckSpec,
    "extra_tests": ExtraTestSpec,
}


class SourceMappedDict(dict[str, Any]):
    """A mapping with a source location, such as `leaves.yaml:9`, for itself and for each key."""

    def __init__(self, location: str) -> None:
        super().__init__()
        self.location = location
        self.key_locations: dict[str, str] = {}

    def set_value(self, key: str, value: Any, location: str) -> None:
        """Set `key` to `value`, and record that it was defined at `location`."""
        self[key] = value
        self.key_locations[key] = location

    def get_location(self, *path: object) -> str:
        """Return the location of the deepest key of `path` that exists, or else that of the mapping."""
        if not path:
            return self.location
        key = str(path[0])
        value = self.get(key)
        if len(path) > 1 and isinstance(value, SourceMappedDict):
            return value.get_location(*path[1:])
        return self.key_locations.get(key, self.location)

    def merge(self, other: SourceMappedDict) -> SourceMappedDict:
        """Return a new mapping with the keys of both. The values and locations of `other` take precedence."""
        merged = SourceMappedDict(other.location)
        for mapping in (self, other):
            for key, value in mapping.items():
                merged.set_value(key, value, mapping.get_location(key))
        return merged


class _NodeConverter:
    """Converts ruamel.yaml's round-trip nodes to built-in types and `SourceMappedDict`."""

    def __init__(self, source: str, with_line_numbers: bool) -> None:
        self.source = source
        self.with_line_numbers = with_line_numbers
        self.value_count = 0

    def format_location(self, line_index: int) -> str:
        return f"{self.source}:{line_index + 1}" if self.with_line_numbers else self.source

    def convert_node(self, node: Any) -> Any:
        # Nested aliases expand exponentially, so the file's size does not bound the value count.
        self.value_count += 1
        if self.value_count > MAX_VALUE_COUNT:
            raise InputError(f"{self.source}: more than {MAX_VALUE_COUNT:,} values after alias expansion.")
        if isinstance(node, CommentedMap):
            return self._convert_mapping(node)
        if isinstance(node, list):
            return [self.convert_node(item) for item in node]
        return self._convert_scalar(node)

    def _convert_mapping(self, node: CommentedMap) -> SourceMappedDict:
        mapping = SourceMappedDict(self.format_location(node.lc.line))
        key_positions = node.lc.data or {}
        for key, value in node.items():
            # A key from a merge (`<<`) has no position of its own.
            line_index = key_positions[key][0] if key in key_positions else node.lc.line
            mapping.set_value(str(key), self.convert_node(value), self.format_location(line_index))
        return mapping

    def _convert_scalar(self, node: Any) -> bool | int | float | str | None:
        if node is None:
            return None
        if isinstance(node, bool | ScalarBoolean):
            return bool(node)
        if hasattr(node, "tag"):
            raise InputError(f"{self.source}: YAML tags such as {node.tag} are not allowed in a recipe.")
        if isinstance(node, int):
            return int(node)
        if isinstance(node, float):
            return float(node)
        return str(node)


def read_yaml(path: Path) -> Any:
    """Parse the YAML file at `path`. Locations have the form `path:line`."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path}: the file exceeds the limit of {MAX_FILE_BYTES:,} bytes for a recipe.")
    return parse_yaml(path.read_bytes(), str(path), with_line_numbers=True)


def parse_yaml(text: bytes | str, source: str, with_line_numbers: bool = False) -> Any:
    """Parse `text`, with every mapping as a `SourceMappedDict`. `source` names the file or the option."""
    converter = _NodeConverter(source, with_line_numbers)
    try:
        return converter.convert_node(YAML().load(text))
    except InputError:
        raise
    except Exception as error:  # For some invalid input, ruamel.yaml raises KeyError or AssertionError.
        mark = getattr(error, "problem_mark", None)
        location = converter.format_location(mark.line) if mark else source
        problem = getattr(error, "problem", None) or get_first_line(error)
        hint = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
        raise InputError(f"{location}: invalid YAML: {problem}.{hint}") from None


def attach_location(values: object, location: str) -> Any:
    """Convert `values` from Python or the command line to parsed YAML whose keys all have `location`."""
    return parse_yaml(json.dumps(values, default=str, ensure_ascii=False), location)


def validate_spec[SpecT: BaseModel](spec_type: type[SpecT], values: SourceMappedDict, subject: str) -> SpecT:
    """Return `values` as a `spec_type`, or raise an `InputError` with the location of the first error.

    `subject` names `values` in the message, such as "the recipe".
    """
    try:
        return spec_type.model_validate(values)
    except ValidationError as validation_error:
        errors = validation_error.errors()

    # A misspelled key often causes the other errors, so it is reported first.
    unknown_key_errors = [error for error in errors if error["type"] == "extra_forbidden"]
    if unknown_key_errors:
        error = unknown_key_errors[0]
        message = _format_unknown_key(error, spec_type, subject)
    else:
        error = errors[0]
        message = _format_invalid_value(error, subject)
    raise InputError(f"{values.get_location(*error['loc'])}: {message}")


def _format_unknown_key(error: ErrorDetails, spec_type: type[BaseModel], subject: str) -> str:
    *parent_keys, key = error["loc"]
    for parent_key in map(str, parent_keys):
        if parent_key in NESTED_SPECS:
            subject = parent_key
            spec_type = NESTED_SPECS[parent_key]
    return f'{subject} has no key "{key}". {suggest_match(key, get_spec_fields(spec_type))}'


def _format_invalid_value(error: ErrorDetails, subject: str) -> str:
    reason = _format_reason(error)
    if not error["loc"]:
        return f"{subject}: {reason}"
    # pydantic adds the names of union members, such as "list[str]", to the path.
    key = ".".join(part for part in map(str, error["loc"]) if "[" not in part)
    if error["type"] == "missing":
        return f'"{key}" of {subject}: {reason}'
    value = str(error["input"])[:MAX_QUOTED_VALUE_LENGTH]
    return f'"{key}" of {subject} cannot be {value!r}: {reason}'


def _format_reason(error: ErrorDetails) -> str:
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if error["type"] == "literal_error":
        # pydantic formats the choices as "'a', 'b' or 'c'".
        choices = error["ctx"]["expected"].split("'")[1::2]
        reason += ". " + suggest_match(error["input"], choices)
    elif error["type"] in ("less_than", "less_than_equal") and list(error["ctx"].values()) == [1]:
        reason += "; write 25% as 0.25"
    return reason if reason.endswith((".", "?")) else f"{reason}."
