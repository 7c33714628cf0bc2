"""The `train` and `distill` stages. A `distill` stage is a `train` stage whose context has a teacher."""

from plantcompress.data.dataset import Dataset
from plantcompress.formats.report import StageRecord
from plantcompress.models.builder import validate_forward_pass
from plantcompress.models.class_extension import extend_classes
from plantcompress.models.importing import create_initial_model
from plantcompress.models.model import Model
from plantcompress.recipe.config import NetworkConfig, TrainConfig
from plantcompress.stages.context import StageContext, StageOutput


def run_train_stage(config: TrainConfig, context: StageContext) -> StageOutput:
    """Train from scratch, fine-tune, or train a linear probe on a frozen encoder."""
    is_new_model = context.parent is None
    model = prepare_model(config, context)
    trainer = context.create_trainer(config.training)
    from_scratch = is_new_model and not _has_pretrained_weights(config)
    has_new_head = is_new_model or _should_train_outputs_as_new(config, context, model)
    history = trainer.train(model, config.freeze, from_scratch, has_new_head)
    notes = _list_absent_class_notes(model, context.dataset) if history else []
    return StageOutput(model, StageRecord(history=history, notes=notes))


def prepare_model(config: NetworkConfig, context: StageContext) -> Model:
    """Return the model that training starts from: a new one, or the parent at `config.image_size`.

    The parent's head is extended with the dataset's classes that it lacks.
    """
    if context.parent is None:
        model = create_initial_model(config, context.dataset.classes)
        return model.update(training_data=context.dataset.splits_fingerprint)
    model = context.parent.update(image_size=config.image_size)
    validate_forward_pass(model)
    return extend_classes(model, context.dataset.classes)


def _should_train_outputs_as_new(config: TrainConfig, context: StageContext, model: Model) -> bool:
    """Return whether `model` has classes that its parent lacks, and they need the higher rate of a new head.

    Muon's default rate is high enough, and a linear probe has one rate.
    """
    if context.parent is None or context.parent.metadata.classes == model.metadata.classes:
        return False
    return config.freeze != "encoder" and config.training.optimizer != "muon"


def _list_absent_class_notes(model: Model, dataset: Dataset) -> list[str]:
    """Return a note if `model` has classes that `dataset` can neither train nor measure."""
    absent_classes = sorted(set(model.metadata.classes) - set(dataset.classes))
    if not absent_classes:
        return []
    return [
        f'The data has no images of {len(absent_classes)} of its classes, such as "{absent_classes[0]}", '
        "so training suppressed them. To keep a class, include its images."
    ]


def _has_pretrained_weights(config: NetworkConfig) -> bool:
    return bool(config.pretrained or config.weights)
