"""Read a versioned JSON file and validate it against its schema."""

import json
from pathlib import Path

from pydantic import BaseModel, ValidationError

from plantcompress.errors import InputError


def read_json_file[Schema: BaseModel](schema: type[Schema], file: Path, directory_kind: str) -> Schema:
    """Parse `file` as `schema`. Raise InputError if it is missing, invalid or of an unsupported format.

    `directory_kind`, such as "run" or "model", describes the parent directory in the error message.
    """
    if not file.is_file():
        raise InputError(f"{file.parent}: not a {directory_kind} directory: it has no {file.name}.")
    content = file.read_bytes()
    try:
        # Windows PowerShell writes redirected output in UTF-16, or in UTF-8 with a byte-order mark.
        return schema.model_validate_json(content.decode(json.detect_encoding(content)))
    except UnicodeDecodeError as error:
        raise InputError(f"{file}: corrupt, or not written by plantcompress: {error.reason}.") from None
    except ValidationError as error:
        first_error = error.errors()[0]
    if first_error["loc"] == ("format",):
        raise InputError(
            f"{file}: `format` {first_error['input']} requires a newer plantcompress. Upgrade plantcompress."
        )
    field_path = ".".join(map(str, first_error["loc"]))
    raise InputError(f"{file}: corrupt, or not written by plantcompress: {field_path}: {first_error['msg']}.")
