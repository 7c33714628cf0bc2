"""Generate `docs/keys.md`, the reference of recipe keys."""

from typing import Literal, NamedTuple, get_args, get_origin

from pydantic.fields import FieldInfo

from plantcompress.recipe import schema
from plantcompress.recipe.stage_table import STAGES

INTRODUCTION = "Generated from the schema. In `chain`, the key `min_lr` is the option `--min-lr`."


class Section(NamedTuple):
    """A table of the keys of `spec`, without the keys of `documented_bases`, which earlier tables list."""

    heading: str
    spec: type[schema.Spec]
    documented_bases: tuple[type[schema.Spec], ...] = ()


SECTIONS = [
    Section("Top level", schema.RecipeSpec),
    Section("data", schema.DataSpec),
    Section("Every stage", schema.StageSpec),
    Section("Every stage but load", schema.TrainingSpec, (schema.StageSpec,)),
    Section("distill, prune and quantize", schema.TeacherSpec, (schema.TrainingSpec,)),
    Section("load", schema.LoadSpec, (schema.StageSpec,)),
    Section("pretrain, train and distill", schema.NetworkSpec, (schema.TrainingSpec,)),
    Section("pretrain", schema.PretrainSpec, (schema.NetworkSpec,)),
    Section("train and distill", schema.TrainSpec, (schema.NetworkSpec,)),
    Section("distill", schema.DistillSpec, (schema.TeacherSpec, schema.TrainSpec)),
    Section("prune", schema.PruneSpec, (schema.TeacherSpec,)),
    Section("quantize", schema.QuantizeSpec, (schema.TeacherSpec,)),
    Section("check", schema.CheckSpec),
]


def describe_field(field: FieldInfo) -> str:
    """Return the help text of a recipe key, with its choices and its default."""
    sentences = [str(field.description)]
    choices = _get_choices(field)
    if choices:
        sentences.append(f"One of: {', '.join(choices)}.")
    if isinstance(field.default, str | int | float):
        sentences.append(f"Default: {str(field.default).lower()}.")
    return " ".join(sentences)


def _get_choices(field: FieldInfo) -> tuple[str, ...]:
    """Return the values of a `Literal` or optional `Literal` field, and no values for any other."""
    if get_origin(field.annotation) is dict:
        return ()
    for annotation in (field.annotation, *get_args(field.annotation)):
        if get_origin(annotation) is Literal:
            return get_args(annotation)
    return ()


def _list_sections() -> list[Section]:
    """Return `SECTIONS`, and one for each stage kind whose spec they lack."""
    documented_specs = {section.spec for section in SECTIONS}
    stage_sections = [
        Section(kind, entry.spec, entry.spec.__bases__)
        for kind, entry in STAGES.items()
        if entry.spec not in documented_specs
    ]
    return SECTIONS + stage_sections


def render_key_reference() -> str:
    """Return the reference as Markdown, with no final newline."""
    lines = ["# Recipe keys", "", INTRODUCTION]
    for section in _list_sections():
        documented_keys = {key for base in section.documented_bases for key in schema.get_spec_fields(base)}
        lines += ["", f"## {section.heading}", "", "| Key | Meaning |", "|---|---|"]
        for key, field in schema.get_spec_fields(section.spec).items():
            if key not in documented_keys:
                lines.append(f"| `{key}` | {describe_field(field)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(render_key_reference())
