"""Reject the training keys of a `quantize` stage that does not train."""

from collections.abc import Sequence

from plantcompress.errors import InputError
from plantcompress.recipe.loader import StageDefinition
from plantcompress.recipe.schema import QuantizeSpec, StageSpec, TeacherSpec, get_spec_fields

# The keys of `TeacherSpec` that post-training quantization reads too.
POST_TRAINING_KEYS = {*get_spec_fields(StageSpec), "from", "seed", "device", "balance", "allow_collapse"}
QAT_KEYS = frozenset(get_spec_fields(TeacherSpec).keys() - POST_TRAINING_KEYS)
# Version 0.1.0 wrote all of these into every `quantize` stage of a saved recipe, whatever its method.
SAVED_RECIPE_KEYS = {"min_lr", "schedule", "warmup", "gamma", "weight_decay", "label_smoothing", "precision"}


def list_unused_keys(branch_specs: Sequence[StageSpec]) -> frozenset[str]:
    """Return the keys that a stage accepts, but that none of its sweep branches reads."""
    if all(isinstance(spec, QuantizeSpec) and spec.method != "qat" for spec in branch_specs):
        return QAT_KEYS
    return frozenset()


def check_unused_keys(stage: StageDefinition, branch_specs: Sequence[StageSpec]) -> None:
    """Raise `InputError` if `stage` itself, rather than `defaults`, sets a key that has no effect."""
    given_keys = {key for key, value in stage.values.items() if value is not None} - stage.inherited_keys
    given_keys.update(stage.list_swept_keys())
    unused_keys = given_keys & list_unused_keys(branch_specs)
    if unused_keys and not SAVED_RECIPE_KEYS.issubset(given_keys):
        key = min(unused_keys)
        location = stage.values.get_location(key if key in stage.values else "sweep")
        raise InputError(
            f'{location}: stage "{stage.name}" sets `{key}`, which has no effect unless it trains. '
            "Set `method: qat`, or remove the key."
        )
