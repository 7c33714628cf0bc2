"""The schema of `report.json`, which every rendering, merge and check reads.

Field names are stored names and public Python API. Accuracies, recalls and drops are fractions in [0, 1].
"""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from plantcompress.errors import InputError, suggest_match
from plantcompress.recipe.schema import NAME_PATTERN, CheckSpec
from plantcompress.targets import TargetName

Interval = tuple[float, float]
CONTROL_SUFFIX = "--control"


class DataSummary(BaseModel):
    """The dataset that a run was trained and evaluated on."""

    name: str = ""
    credit: str | None = None
    synthetic: bool = False
    layout: str = ""
    columns: dict[str, str] = {}
    """The table column that was used for each of `path`, `label`, `split`, `group` and `fold`."""
    fold: int | None = None
    merged_labels: dict[str, str] = {}
    """The class of each label that is a spelling variant of it."""
    classes: list[str] = []
    counts: dict[str, list[int]] = {}
    """The image count of each class, by split."""
    fingerprint: str | None = None
    test_fingerprint: str | None = None
    test_ids: str = ""
    """The first 8 bytes of each test image's content digest, in the order of `correct`, in base64."""
    unlabeled: int = 0
    negatives: int = 0
    duplicates_left_out: int = 0
    """The number of training images excluded as duplicates of validation or test images."""
    trained_on_left_out: int = 0
    """The number of given validation and test images excluded because a model was trained on them."""
    groups_across_splits: int = 0
    """The number of groups that the data's own splits divide."""
    unreadable: list[str] = []
    skipped: dict[str, int] = {}
    """The number of files and directories that yield no sample, by reason."""


class MachineInfo(BaseModel):
    """The machine and the runtime on which latency was measured."""

    name: str = ""
    processor: str = ""
    system: str = ""
    cores: int = 0
    runtime: str = ""
    threads: int = 1

    def format_thread_count(self) -> str:
        """Return `threads` with its noun, such as "4 threads"."""
        noun = "threads" if self.threads > 1 else "thread"
        return f"{self.threads} {noun}"

    def __str__(self) -> str:
        return f"{self.name or self.processor}, {self.runtime}, {self.format_thread_count()}"


class EpochMetrics(BaseModel):
    """The mean training loss and the validation accuracy of one epoch."""

    loss: float
    val_accuracy: float | None
    """None if the epoch was not validated."""


class PruningSummary(BaseModel):
    """The validation accuracy drop of a `prune` stage that has a `max_drop`."""

    val_drop: float
    max_drop: float


class CollapsedClass(BaseModel):
    """A class whose recall on the validation and test images collapsed from that of the parent."""

    name: str
    parent_recall: float
    recall: float
    image_count: int


class QuantizationSummary(BaseModel):
    """The precision plan that a `quantize` stage selected, and its validation accuracy drop."""

    method: str
    int8_share: float
    """The fraction of the layers' weights that are stored in int8."""
    float_layers: list[str]
    """Layers that compute in float32; their weights may still be stored in int8."""
    narrow_layers: list[str] = []
    """Layers whose weights are stored in int4."""
    val_drop: float
    max_drop: float
    max_size: int | None = None
    max_ram: int | None = None
    held: bool
    """Whether `val_drop` is within `max_drop`."""
    trials: int


class StageRecord(BaseModel):
    """What a stage records while it runs."""

    stage_seconds: float | None = None
    history: list[EpochMetrics] = []
    quantization: QuantizationSummary | None = None
    pruning: PruningSummary | None = None
    notes: list[str] = []
    scored_in: str = "onnxruntime"
    """Or `torch on DEVICE`, in which case the accuracies describe the network, not its exported file."""


class ModelCost(BaseModel):
    """The static cost of an exported model. Compute and activations are for one image."""

    size_bytes: int
    """The size of the deployed file; flash for the target `c`."""
    ram_bytes: int | None = None
    """The RAM of one inference on the target."""
    instruction_count: int | None = None
    """Emulated instructions for one image, from `measure --runtime cortex-m4`."""
    params: int
    gflops: float
    macs: int = 0
    peak_activation_bytes: int | None = None
    image_size: int = 0
    sha256: str | None = None
    """Of the ONNX file."""
    target_sha256: str | None = None
    """Of `target_file`."""


class AccuracyMetrics(BaseModel):
    """Metrics on the test split, except `val_*`. Per-class lists follow `DataSummary.classes`."""

    accuracy: float | None = None
    accuracy_interval: Interval | None = None
    val_accuracy: float | None = None
    val_interval: Interval | None = None
    macro_recall: float | None = None
    macro_f1: float | None = None
    top5_accuracy: float | None = None
    worst_class_recall: float | None = None
    calibration_error: float | None = None
    calibration_temperature: float | None = None
    answered_fraction: float | None = None
    """The fraction of the test images that are not `unsure`."""
    answered_accuracy: float | None = None
    robustness: float | None = None
    accuracy_under: dict[str, float] = {}
    """Accuracy on a sample of the test split, clean and under each corruption."""
    extra_tests: dict[str, float] = {}
    class_recall: list[float | None] = []
    class_precision: list[float | None] = []
    """None for a class that is never predicted."""
    reliability: list[tuple[float, float, int]] = []
    """The mean confidence, the accuracy and the image count of each nonempty confidence bin."""
    coverage_curve: list[tuple[float, float]] = []
    """Fractions of the images, most confident first and outliers last, each with its accuracy."""
    confusion: list[tuple[int, int, int]] = []
    """True class index, predicted class index and count. -1 is a model class that the dataset lacks."""
    correct: str = ""
    """An encoded bitset with one bit for each test image, ordered by class and then by content."""


class SpeedMetrics(BaseModel):
    """Measured inference speed. `latency_ms` is the median for one image."""

    latency_ms: float
    latency_p95_ms: float | None = None
    throughput_per_s: float | None = None
    cpu_ms: float | None = None
    energy_mj: float | None = None


class ModelIdentity(BaseModel):
    """A model's name, its file and its edges in the recipe graph."""

    name: Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]
    stage: str
    parent: str | None = None
    teacher: str | None = None
    file: str
    target_file: str | None = None
    """The deployed file, relative to the run directory, if it is not the ONNX `file`."""
    control: str | None = None
    arch: str | None = None
    pretrained: bool | None = None
    frozen: bool = False
    """Whether only the classifier head was trained."""
    licences: list[str] = []


class AccuracyGain(BaseModel):
    """Test accuracy minus the control's, with the p-value of McNemar's two-sided test."""

    accuracy: float
    p_value: float


class DeviceTiming(BaseModel):
    """A latency that was measured on another machine."""

    machine: MachineInfo
    latency_ms: float
    latency_p95_ms: float | None = None


class ModelResult(StageRecord, SpeedMetrics, ModelCost, AccuracyMetrics, ModelIdentity):
    """Everything that a report records about one model."""

    devices: list[DeviceTiming] = []
    collapsed_classes: list[CollapsedClass] = []
    teacher_agreement: float | None = None
    gain_over_control: AccuracyGain | None = None
    embedding: list[tuple[float, float, int]] = []
    """The t-SNE coordinates and the class index of each image in a sample of the test split."""


class Report(BaseModel):
    """The results of one run, or of several merged runs."""

    format: Literal[1] = 1
    recipe: str
    target: TargetName = "onnxruntime"
    data: DataSummary = DataSummary()
    machine: MachineInfo = MachineInfo()
    models: Annotated[list[ModelResult], Field(min_length=1)]
    deliverable: str | None = None
    """The recipe's `check.model`, or else its last stage, even if `--only` did not build it."""
    check: CheckSpec | None = None
    failures: list[str] = []
    recipe_text: str = ""

    def model(self, name: str) -> ModelResult:
        """Return the model `name`, or the first branch of the stage `name`."""
        return self.select(name)[0]

    def select(self, name: str | None) -> list[ModelResult]:
        """Return the model `name`, or the branches of the stage `name` without their controls.

        None selects the last stage. Raise InputError if nothing matches.
        """
        candidates = [model for model in self.models if not model.name.endswith(CONTROL_SUFFIX)]
        if not candidates:
            candidates = self.models
        name = name or get_stage_name(candidates[-1].name)
        matches = [model for model in self.models if model.name == name]
        if not matches:
            matches = [model for model in candidates if get_stage_name(model.name) == name]
        if not matches:
            suggestion = suggest_match(name, [model.name for model in self.models])
            raise InputError(f'The run "{self.recipe}" has no model "{name}". {suggestion}')
        return matches


def get_stage_name(model_name: str) -> str:
    """Return `model_name` without its sweep and control suffixes: "int8--ratio-0.5" gives "int8"."""
    return model_name.partition("--")[0]
