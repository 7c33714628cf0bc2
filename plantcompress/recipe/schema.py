"""The recipe keys as users type them, with the help texts that the CLI and `docs/keys.md` show."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from plantcompress.recipe.fractions import DropTolerance, IncreaseTolerance, Proportion, SlowdownTolerance
from plantcompress.targets import TargetName

NAME_PATTERN = r"\w[\w.+-]*"
MAX_NAME_LENGTH = 60
SIZE_PATTERN = re.compile(r"\s*\d*\.?\d+\s*([kmg]i?b?|b)?\s*", re.IGNORECASE)


def sanitize_name(text: str) -> str:
    """Convert `text` to a string that is safe as the name of a model or a directory."""
    return re.sub(r"[^\w.+]+", "-", text).strip("-.+") or "none"


def _validate_name(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name) or "--" in name or len(name) > MAX_NAME_LENGTH:
        raise ValueError(
            f"a name has at most {MAX_NAME_LENGTH} letters, digits, dots, underscores and single dashes"
        )
    return name


def _normalize_size(size: object) -> object:
    """Validate the format of a size string, and complete a unit such as "k" or "Mi" with "b"."""
    if not isinstance(size, str):
        return size
    # pydantic parses a prefix of the string and ignores the rest, so "100,000" would become 100 bytes.
    if not SIZE_PATTERN.fullmatch(size):
        raise ValueError("expected a size such as 100KB, 1.5MB or 100000")
    return re.sub(r"(?<=[kmgi])$", "b", size.strip().lower())


Name = Annotated[str, AfterValidator(_validate_name)]
Size = Annotated[ByteSize, BeforeValidator(_normalize_size), Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
FractionBelowOne = Annotated[float, Field(ge=0, lt=1)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
PositiveInt = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
ImageSize = Annotated[int, Field(ge=16, le=1024)]
Width = Annotated[float, Field(ge=0.1, le=16)]
DeviceName = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]
AugmentationName = Literal[
    "none", "light", "standard", "transfer", "jpeg", "diseasedcnn", "deepcnn", "plant-monitoring"
]


def define_key(default: Any, description: str, alias: str | None = None) -> Any:
    """Return the pydantic field of a recipe key. A `default` of `...` makes the key required."""
    return Field(default, description=description, alias=alias)


def get_spec_fields(spec_type: type[BaseModel]) -> dict[str, FieldInfo]:
    """Return the fields of `spec_type` by recipe key, which is the field's alias if it has one."""
    return {field.alias or name: field for name, field in spec_type.model_fields.items()}


def is_boolean_field(field: FieldInfo) -> bool:
    """Return whether `field` is a `bool` or an optional `bool`."""
    return field.annotation in (bool, bool | None)


class Spec(BaseModel):
    """A mapping in a recipe. A null value selects the automatic default.

    `path_keys` lists the keys whose values are paths relative to the recipe file.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)
    path_keys: ClassVar[tuple[str, ...]] = ()

    @field_validator("*", mode="before")
    @classmethod
    def _reject_boolean_as_number(cls, value: object, info: ValidationInfo) -> object:
        if isinstance(value, bool) and not is_boolean_field(cls.model_fields[str(info.field_name)]):
            raise ValueError("this key does not take a boolean")
        return value


class ExtraTestSpec(Spec):
    """An additional test set."""

    path_keys = ("path", "class_map")
    path: str = define_key(..., "A dataset in any layout. Its test split is used, or all images without one.")
    class_map: str | None = define_key(None, "CSV with `label` and `maps_to`. Unmapped classes are excluded.")


class DataSpec(Spec):
    """The dataset and how to read it."""

    path_keys = ("path", "root", "class_names", "unlabeled", "negatives")
    path: str | None = define_key(
        None, "A directory, a .zip file, a table, `synthetic`, `synthetic-field` or `plantvillage`."
    )
    image_size: ImageSize = define_key(128, "Height and width of the models' input, in pixels.")
    split_seed: Seed = define_key(0, "Seed of the assignment of images to train, val and test.")
    classes: list[str] | None = define_key(None, "Use only these classes.")
    root: str | None = define_key(None, "Base directory of the paths in a CSV file.")
    columns: dict[Literal["path", "label", "split", "group"], str] = define_key(
        {}, "The CSV file's column names for `path`, `label`, `split` and `group`."
    )
    class_names: dict[str, str] | list[str] | str | None = define_key(
        None, "Names for labels: a mapping, a list for the labels 0, 1, ..., or a CSV file."
    )
    keep_duplicates: bool = define_key(False, "Keep training images that duplicate val or test images.")
    unlabeled: str | None = define_key(
        None, "A directory of unlabeled images for distillation and `pretrain`."
    )
    negatives: str | None = define_key(None, "A directory of images that the model must reject as `unsure`.")
    fold: Annotated[int, Field(ge=0)] | None = define_key(
        None, "The fold to use of a dataset that is published in folds. Default: the first."
    )
    extra_tests: dict[Name, ExtraTestSpec] = define_key(
        {}, "Additional test sets by name, each with a `path` and a `class_map`."
    )
    credit: str | None = define_key(None, "The dataset's authors and licence, shown in reports.")


class StageSpec(Spec):
    """The keys of every stage."""

    name: Name | None = define_key(None, "The model's name. Default: the stage's kind.")
    sweep: dict[str, list[Any]] | list[dict[str, Any]] | None = define_key(
        None, "Values to branch over: a mapping of lists (their Cartesian product) or a list of mappings."
    )
    scoring: Literal["auto", "onnxruntime", "torch"] = define_key(
        "auto", "Runtime that evaluates accuracy. Auto: ONNX Runtime, but torch on a GPU above 30 GFLOPs."
    )


class ArchitectureSpec(Spec):
    """The keys that select a network."""

    path_keys: ClassVar[tuple[str, ...]] = ("weights",)
    arch: str | None = define_key(
        None, "A built-in architecture such as `leafnet2-s`, a timm name, `torchvision:NAME` or a hub id."
    )
    width: Width | None = define_key(None, "Channel multiplier of `leafnet`. Default: 1.")
    weights: str | None = define_key(None, "A .safetensors, .pth or .ckpt file, or a transformers directory.")
    image_size: ImageSize | None = define_key(
        None, "Input height and width in pixels. Default: the parent's, or `data.image_size`."
    )


class LoadSpec(StageSpec, ArchitectureSpec):
    """Load trained weights, or a model directory of an earlier run."""

    path_keys = ("weights", "factory", "classes")
    weights: str | None = define_key(
        None, "A .safetensors, .pth or .ckpt state dict, or a model or transformers directory."
    )
    factory: str | None = define_key(
        None, "`file.py:function` that returns the network. The file is executed."
    )
    classes: list[str] | str | None = define_key(
        None, "Class names in output order, or a file of them. Default: the checkpoint's, else the dataset's."
    )
    mean: tuple[Fraction, Fraction, Fraction] | None = define_key(
        None, "RGB mean for normalizing pixels in [0, 1]. Default: the architecture's."
    )
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = define_key(
        None, "RGB standard deviation for normalizing pixels in [0, 1]. Default: the architecture's."
    )
    resize: Annotated[int, Field(ge=16, le=4096)] | None = define_key(
        None, "Pixels to which the model's training resized the shorter side, before `center_crop`."
    )
    center_crop: ImageSize | None = define_key(
        None, "Height and width in pixels of the centre crop that the model was trained with."
    )


class TrainingSpec(StageSpec):
    """The keys of every stage that can run the training loop."""

    parent: str | None = define_key(None, "Stage whose weights initialize this one.", alias="from")
    epochs: Annotated[int, Field(ge=0, le=100_000)] | None = define_key(
        None, "Number of training epochs. Default: more for smaller datasets."
    )
    max_seconds: PositiveFloat | None = define_key(
        None, "Time limit of the training loop, in seconds. The schedule is compressed to end within it."
    )
    batch_size: Annotated[int, Field(ge=2)] | None = define_key(
        None, "Images per training step. Default: 32 or 64; 256 for a frozen encoder."
    )
    optimizer: Literal["muon", "adamw", "adam", "sgd"] | None = define_key(
        None, "Default: muon for `leafnet2` and for networks trained from scratch, else adamw."
    )
    lr: PositiveFloat | None = define_key(
        None, "Peak learning rate. Default: depends on the optimizer and the architecture."
    )
    min_lr: NonNegativeFloat = define_key(0.0, "Learning rate at the end of the schedule.")
    schedule: Literal["linear", "cosine", "exponential", "constant"] = define_key(
        "linear", "Learning-rate decay."
    )
    warmup: FractionBelowOne = define_key(0.05, "Fraction of the steps used for learning-rate warmup.")
    gamma: Annotated[float, Field(gt=0, le=1)] = define_key(
        0.9, "Decay factor per epoch of the exponential schedule."
    )
    weight_decay: NonNegativeFloat | None = define_key(
        None,
        "Decoupled for muon and adamw; an L2 term for adam and sgd. Default: 0.05; up to 0.2 for `leafnet2`.",
    )
    augment: AugmentationName | None = define_key(
        None,
        "Augmentation policy; the last three reproduce papers. "
        "Default: standard; transfer to fine-tune `leafnet2`; none for a frozen encoder.",
    )
    label_smoothing: Fraction = define_key(0.1, "Probability mass distributed uniformly over all classes.")
    allow_collapse: bool = define_key(
        False, "Do not fail if the recall of a class collapses from that of the `from` model."
    )
    balance: Literal["auto", "none"] = define_key(
        "auto", "Class balancing in training, calibration and model selection. Auto: for imbalanced data."
    )
    seed: Seed | None = define_key(None, "Random seed. Default: the recipe's.")
    device: DeviceName = define_key(
        "auto", "auto, cpu, cuda, cuda:N or mps. Auto selects CUDA, then MPS, if available."
    )
    precision: Literal["auto", "float32", "bfloat16"] = define_key(
        "auto", "Training precision. Auto: bfloat16 where the device supports it natively."
    )


class TeacherSpec(TrainingSpec):
    """The keys of every stage that can train with knowledge distillation."""

    teacher: str | None = define_key(
        None, "Stage to distill from. Default: the previous stage in distill, else `from`."
    )
    temperature: PositiveFloat = define_key(2.0, "Softmax temperature of the distillation loss.")
    soft_weight: Fraction = define_key(
        0.5, "Loss = (1 - soft_weight) * label loss + soft_weight * distillation loss."
    )
    divergence: Literal["forward", "reverse"] = define_key(
        "forward", "KL(teacher || student), or the reverse: KL(student || teacher)."
    )
    feature_weight: NonNegativeFloat | None = define_key(
        None, "Weight of final-feature matching in the distillation loss. Default: 4 in distill, else 0."
    )
    views: Annotated[int, Field(ge=1, le=256)] | None = define_key(
        None,
        "Augmented views per image with cached teacher outputs. Default: 1 with `augment: transfer`, "
        "else more for smaller datasets.",
    )


class NetworkSpec(TrainingSpec, ArchitectureSpec):
    """The keys of every stage that trains either a new network or its parent's."""

    pretrained: bool | None = define_key(
        None, "Initialize with pretrained weights. Default: true where they exist."
    )


class PretrainSpec(NetworkSpec):
    """Match a teacher's features without labels, then fit a linear probe."""

    teacher: str | None = define_key(None, "Stage whose features are matched. Default: DINOv2-S at 112 px.")
    views: Annotated[int, Field(ge=1, le=256)] = define_key(
        1, "Crops per image with cached teacher features."
    )


class TrainSpec(NetworkSpec):
    """Train from scratch, fine-tune, or fit a head on a frozen encoder."""

    freeze: Literal["none", "stem", "encoder"] | None = define_key(
        None,
        "`encoder` trains only the head, on cached features (a linear probe). `stem` keeps the first three "
        "blocks of a `leafnet2`. Default: stem when fine-tuning one at 112 px or more on under 5,000 images, "
        "else none.",
    )


class DistillSpec(TeacherSpec, TrainSpec):
    """Train a student on the labels and on a teacher's outputs."""

    control: bool = define_key(False, "Also train the same student with no teacher, as NAME--control.")


class PruneSpec(TeacherSpec):
    """Remove channels, MLP units and attention heads, then fine-tune."""

    ratio: FractionBelowOne | None = define_key(None, "Fraction of the channels to remove. Default: 0.25.")
    max_gflops: PositiveFloat | None = define_key(
        None, "Instead of ratio: prune to this many GFLOPs per image."
    )
    max_params: PositiveInt | None = define_key(None, "Instead of ratio: prune to this many parameters.")
    max_size: Size | None = define_key(
        None, "Instead of ratio: prune to this estimated int8 file size, such as 100KB."
    )
    max_ram: Size | None = define_key(
        None, "Instead of ratio: prune to this estimated RAM on the target, such as 48KB."
    )
    max_drop: Proportion | None = define_key(
        None,
        "Maximum drop in validation accuracy from the parent: 1% or 0.01 is one point. Default: no limit.",
    )
    importance: Literal["magnitude", "taylor"] = define_key("taylor", "Criterion that ranks channels.")
    scope: Literal["layer", "global"] = define_key(
        "layer", "Prune the same fraction of each layer, or rank the channels of all layers together."
    )
    steps: Annotated[int, Field(ge=1, le=100)] = define_key(
        1, "Pruning iterations; `epochs` is divided among them."
    )
    round_to: PositiveInt | None = define_key(
        None, "Round channel counts to a multiple of this. Default: 16, or 8 under 64 channels."
    )

    @property
    def has_budget(self) -> bool:
        return any((self.max_gflops, self.max_params, self.max_size, self.max_ram))

    @model_validator(mode="after")
    def _reject_ratio_with_budget(self) -> Self:
        if self.ratio is not None and self.has_budget:
            raise ValueError(
                "ratio and a budget (max_gflops, max_params, max_size, max_ram) are mutually exclusive"
            )
        return self


class QuantizeSpec(TeacherSpec):
    """Quantize to int8, within budgets of accuracy and size."""

    method: Literal["auto", "ptq", "qat", "weights"] = define_key(
        "auto",
        "Post-training, quantization-aware or weight-only quantization. Auto: by the network's structure.",
    )
    max_drop: Proportion = define_key(
        0.01, "Maximum drop in validation accuracy from the parent: 1% or 0.01 is one point."
    )
    max_size: Size | None = define_key(
        None,
        "Maximum file size, such as 100KB. The least sensitive layers are stored as int4 until it is met.",
    )
    max_ram: Size | None = define_key(None, "Maximum RAM of one inference on the target, such as 48KB.")


class CheckSpec(Spec):
    """The budgets that a model must meet."""

    model: str | None = define_key(None, "Model or stage that the budgets apply to. Default: the last stage.")
    min_accuracy: Proportion | None = define_key(None, "Minimum test accuracy, such as 0.95 or 95%.")
    min_class_recall: Proportion | dict[str, Proportion] | None = define_key(
        None, "Minimum recall of every class, such as 90%, or a mapping of class names to minimum recalls."
    )
    max_size: Size | None = define_key(None, "Maximum size of the deployed file, such as 100KB.")
    max_ram: Size | None = define_key(None, "Maximum RAM of one inference on the target, such as 48KB.")
    max_gflops: PositiveFloat | None = define_key(None, "Maximum GFLOPs per image.")
    max_latency_ms: PositiveFloat | None = define_key(None, "Maximum median latency in milliseconds.")


class ToleranceSpec(Spec):
    """The regressions from a baseline that `check` allows."""

    max_accuracy_drop: DropTolerance = define_key(0.01, "Maximum drop in accuracy: 1% or 0.01 is one point.")
    max_class_drop: DropTolerance = define_key(0.2, "Maximum drop in any class's recall, such as 20% or 0.2.")
    max_size_increase: IncreaseTolerance = define_key(
        0.01, "Maximum relative increase in size, RAM or GFLOPs, such as 5%."
    )
    max_slowdown: SlowdownTolerance | None = define_key(
        None, "Maximum latency increase in an interleaved benchmark, such as 20% or 1.2x. Default: 2x."
    )


class RecipeSpec(Spec):
    """A recipe's top level. `stages` and `defaults` are validated later, once for each sweep branch."""

    name: Annotated[str, Field(max_length=MAX_NAME_LENGTH)] | None = define_key(
        None, "Name of the run and of its default output directory. Default: the file's name."
    )
    description: str | None = define_key(None, "One-line description of the recipe.")
    seed: Seed = define_key(0, "Random seed of every stage that sets none.")
    target: TargetName = define_key(
        "onnxruntime", "Deployment runtime. Budgets and results of quantized models describe its file."
    )
    data: DataSpec = define_key(DataSpec(), "The dataset.")
    defaults: dict[str, Any] = define_key({}, "Values for every stage that has the key and does not set it.")
    stages: list[Any] = define_key([], "The stages, in order.")
    check: CheckSpec | None = define_key(None, "Budgets that `run` and `check` enforce.")
