"""Render the HTML templates of this package. Every value is escaped."""

import base64
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from plantcompress.console import escape_control_characters

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")


def render_template(name: str, **variables: object) -> str:
    """Return the template `name` of `TEMPLATE_DIRECTORY`, rendered with `variables`."""
    environment = Environment(
        loader=FileSystemLoader(TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return escape_control_characters(environment.get_template(name).render(variables))


def encode_data_uri(content: bytes, media_type: str) -> str:
    """Return a URI that embeds `content` in a page."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
