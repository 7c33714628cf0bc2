"""Read recipes, join them, and apply `--data` and `--set`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from plantcompress.errors import InputError, suggest_match
from plantcompress.recipe.paths import (
    list_builtin_recipes,
    resolve_path,
    resolve_recipe_paths,
    resolve_spec_paths,
)
from plantcompress.recipe.schema import (
    MAX_NAME_LENGTH,
    CheckSpec,
    DataSpec,
    LoadSpec,
    RecipeSpec,
    Spec,
    get_spec_fields,
    sanitize_name,
)
from plantcompress.recipe.stage_table import STAGES
from plantcompress.recipe.yaml_parser import (
    SourceMappedDict,
    attach_location,
    parse_yaml,
    read_yaml,
    validate_spec,
)

# The top-level sections that `--set SECTION.KEY=VALUE` accepts, each with the spec that lists its path keys.
SECTION_SPECS: dict[str, type[Spec]] = {"data": DataSpec, "defaults": LoadSpec, "check": CheckSpec}


@dataclass(frozen=True)
class StageDefinition:
    """A stage's unvalidated values, merged with `defaults`. Planning validates each sweep branch.

    `inherited_keys` are the keys of `values` that only `defaults` sets.
    """

    kind: str
    name: str
    values: SourceMappedDict
    inherited_keys: frozenset[str] = frozenset()

    def list_swept_keys(self) -> list[str]:
        """Return the keys of the stage's `sweep`, which must have been validated."""
        sweep = self.values.get("sweep") or []
        mappings = sweep if isinstance(sweep, list) else [sweep]
        return [key for mapping in mappings for key in mapping]


@dataclass(frozen=True)
class Recipe:
    """One or more joined recipes. `document` is the first one's top level, with its source locations."""

    name: str
    spec: RecipeSpec
    stages: list[StageDefinition]
    document: SourceMappedDict


def load_recipe(
    sources: Sequence[str | Path], data: str | Path | None = None, overrides: Mapping[str, object] = {}
) -> Recipe:
    """Read and join `sources`, which are files or names of built-in recipes. See `join_recipes`."""
    if not sources:
        raise InputError("At least one recipe is required. `plantcompress recipes` lists the built-in ones.")
    return join_recipes([_read_document(str(source)) for source in sources], data, overrides)


def join_recipes(
    documents: list[SourceMappedDict], data: str | Path | None, overrides: Mapping[str, object]
) -> Recipe:
    """Concatenate the stages of `documents`, which are modified in place.

    The first document gives `name`, `seed` and `data`. The last one that has a `check` or a `target` gives
    that. A stage inherits the `defaults` of its own document, then those of the first.

    Args:
        data: Replaces `data.path`. Relative to the working directory.
        overrides: Values by `STAGE.KEY`, `SECTION.KEY`, `name`, `seed` or `target`, as `--set` gives them.
    """
    first_document = documents[0]
    stages_per_document = [_parse_stages(document) for document in documents]
    stages_by_name = _index_stages(list(chain.from_iterable(stages_per_document)))
    if not stages_by_name:
        raise InputError(f"{first_document.location}: the recipe has no `stages`.")

    for document in documents[1:]:
        for key in ("check", "target"):
            if document.get(key):
                first_document.set_value(key, document[key], document.get_location(key))
    if data is not None:
        data_section = _get_or_create_section(first_document, "data")
        data_section.set_value("path", resolve_path(str(data), Path.cwd()), "--data")
    for key_path, value in overrides.items():
        _apply_override(documents, stages_by_name, key_path, value)

    stages = []
    shared_defaults = _get_or_create_section(first_document, "defaults")
    for document, document_stages in zip(documents, stages_per_document, strict=True):
        defaults = shared_defaults.merge(_get_or_create_section(document, "defaults"))
        stages += [_apply_defaults(stage, defaults) for stage in document_stages]
    spec = validate_spec(RecipeSpec, first_document, "the recipe")
    return Recipe(name=str(spec.name), spec=spec, stages=stages, document=first_document)


def parse_overrides(assignments: Sequence[str]) -> dict[str, object]:
    """Parse the `KEY=VALUE` arguments of `--set`. Each value is YAML."""
    overrides = {}
    for assignment in assignments:
        key_path, separator, value = assignment.partition("=")
        if not separator:
            raise InputError(f"--set {assignment}: expected KEY=VALUE, such as student.epochs=3.")
        overrides[key_path.strip()] = parse_yaml(value, f"--set {key_path}")
    return overrides


def _read_document(source: str) -> SourceMappedDict:
    builtin_recipes = list_builtin_recipes()
    path = Path(source) if Path(source).is_file() else builtin_recipes.get(source)
    if path is None:
        suggestion = suggest_match(source, builtin_recipes)
        raise InputError(f'"{source}" is neither a recipe file nor a built-in recipe. {suggestion}')
    document = read_yaml(path)
    if not isinstance(document, SourceMappedDict):
        raise InputError(f"{path}:1: a recipe must be a mapping with `data` and `stages`.")
    document["name"] = document.get("name") or sanitize_name(path.stem)[:MAX_NAME_LENGTH]
    resolve_recipe_paths(document, path.parent)
    return document


def _get_or_create_section(parent: SourceMappedDict, key: str) -> SourceMappedDict:
    """Return the mapping `parent[key]`. A missing or null value is first replaced by an empty mapping."""
    location = parent.get_location(key)
    if parent.get(key) is None:
        parent[key] = SourceMappedDict(location)
    section = parent[key]
    if not isinstance(section, SourceMappedDict):
        raise InputError(f'{location}: "{key}" must be a mapping, such as {key}: {{KEY: VALUE}}.')
    return section


def _parse_stages(document: SourceMappedDict) -> list[StageDefinition]:
    # `RecipeSpec` rejects a null section, which a recipe may have.
    _get_or_create_section(document, "data")
    _get_or_create_section(document, "defaults")
    spec = validate_spec(RecipeSpec, document, "the recipe")
    return [_parse_stage(item, document.get_location("stages")) for item in spec.stages]


def _parse_stage(item: object, list_location: str) -> StageDefinition:
    """Parse one item of `stages`: either `KIND` or `{KIND: {KEY: VALUE}}`."""
    if isinstance(item, str):
        item = attach_location({item: None}, list_location)
    if not isinstance(item, SourceMappedDict) or len(item) != 1:
        location = item.location if isinstance(item, SourceMappedDict) else list_location
        raise InputError(f"{location}: a stage is `- KIND: {{KEY: VALUE}}`. Indent its keys under its kind.")
    (kind,) = item
    if kind not in STAGES:
        raise InputError(f'{item.location}: there is no stage "{kind}". {suggest_match(kind, STAGES)}')
    # A copy, so that overrides do not modify the document.
    values = SourceMappedDict(item.location).merge(_get_or_create_section(item, kind))
    return StageDefinition(kind=kind, name=str(values.get("name") or kind), values=values)


def _index_stages(stages: list[StageDefinition]) -> dict[str, StageDefinition]:
    """Return `stages` by name. Names become directory names, so they must differ by more than case."""
    stages_by_name: dict[str, StageDefinition] = {}
    for stage in stages:
        if stage.name in SECTION_SPECS or stage.name.casefold() in map(str.casefold, stages_by_name):
            location = stage.values.get_location("name")
            raise InputError(f'{location}: the name "{stage.name}" is already in use. Set another `name`.')
        stages_by_name[stage.name] = stage
    return stages_by_name


def _apply_override(
    documents: list[SourceMappedDict], stages: dict[str, StageDefinition], key_path: str, value: object
) -> None:
    location = f"--set {key_path}"
    target, _, key = key_path.rpartition(".")
    override = attach_location({key: value}, location)
    if target in stages:
        if key == "name":
            raise InputError(f"{location}: --set cannot rename a stage. Edit its `name` in the recipe.")
        stage = stages[target]
        resolve_spec_paths(override, STAGES[stage.kind].spec, Path.cwd())
        _remove_sweep_key(stage.values, key)
        mappings = [stage.values]
    elif target in SECTION_SPECS:
        resolve_spec_paths(override, SECTION_SPECS[target], Path.cwd())
        mappings = [_get_or_create_section(document, target) for document in documents]
    elif not target and key in ("name", "seed", "target"):
        mappings = documents
    else:
        name = target or key
        suggestion = suggest_match(name, [*stages, *SECTION_SPECS])
        raise InputError(f'{location}: expected STAGE.KEY=VALUE; there is no stage "{name}". {suggestion}')
    for mapping in mappings:
        mapping.set_value(key, override[key], location)


def _remove_sweep_key(values: SourceMappedDict, key: str) -> None:
    """Remove `key` from a stage's sweep, and then the branches that have become duplicates."""
    sweep = values.get("sweep")
    if isinstance(sweep, dict):
        sweep.pop(key, None)
    elif isinstance(sweep, list):
        for branch in sweep:
            if isinstance(branch, dict):
                branch.pop(key, None)
        values["sweep"] = [branch for index, branch in enumerate(sweep) if branch not in sweep[:index]]


def _apply_defaults(stage: StageDefinition, defaults: SourceMappedDict) -> StageDefinition:
    valid_keys = {key for entry in STAGES.values() for key in get_spec_fields(entry.spec)} - {"name", "sweep"}
    stage_keys = get_spec_fields(STAGES[stage.kind].spec)
    stage_defaults = SourceMappedDict(defaults.location)
    for key, value in defaults.items():
        location = defaults.get_location(key)
        if key not in valid_keys:
            raise InputError(f'{location}: defaults has no key "{key}". {suggest_match(key, valid_keys)}')
        if key in stage_keys:
            stage_defaults.set_value(key, value, location)
    inherited_keys = frozenset(stage_defaults.keys() - stage.values.keys())
    return replace(stage, values=stage_defaults.merge(stage.values), inherited_keys=inherited_keys)
