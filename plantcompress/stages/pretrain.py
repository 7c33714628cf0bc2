"""The `pretrain` stage: label-free feature distillation, then a linear probe."""

from plantcompress.formats.report import StageRecord
from plantcompress.models.builder import create_model
from plantcompress.recipe.config import PretrainConfig
from plantcompress.stages.context import StageContext, StageOutput
from plantcompress.stages.train import prepare_model
from plantcompress.training.device import create_device_context
from plantcompress.training.pretraining import DenseFeatureCache, pretrain_model

DEFAULT_TEACHER_ARCH = "dinov2-s"
DEFAULT_TEACHER_IMAGE_SIZE = 112


def run_pretrain_stage(config: PretrainConfig, context: StageContext) -> StageOutput:
    """Match the teacher's features on the training and unlabeled images. Only the probe uses labels."""
    dataset = context.dataset
    model = prepare_model(config, context)
    teacher = context.teacher
    if teacher is None:
        teacher = create_model(
            DEFAULT_TEACHER_ARCH, dataset.classes, DEFAULT_TEACHER_IMAGE_SIZE, pretrained=True
        )
        licences = dict.fromkeys([*model.metadata.licences, *teacher.metadata.licences])
        model = model.update(licences=list(licences))

    image_sets = {dataset.cache_key: dataset.get_train_images()}
    if dataset.unlabeled is not None:
        image_sets[dataset.unlabeled.cache_key] = dataset.unlabeled.get_images()
    device_context = create_device_context(config.training.device, config.training.precision)
    teacher_caches = [
        DenseFeatureCache(teacher, images, images_key, device_context, context.name)
        for images_key, images in image_sets.items()
    ]
    if config.training.epochs > 0:
        pretrain_model(
            model,
            teacher_caches,
            config.training,
            view_count=config.views,
            name=context.name,
            checkpoint_file=context.checkpoint_directory / "pretraining.checkpoint",
        )
    history = context.create_trainer(config.probe).train_head(model)
    return StageOutput(model, StageRecord(history=history))
