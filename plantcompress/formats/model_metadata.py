"""The schema of `model.json`: everything except the tensors that is needed to rebuild a model."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from plantcompress.formats.calibration import Calibration, OutlierDetector
from plantcompress.recipe.config import RgbValues
from plantcompress.recipe.schema import ImageSize, Width

DimensionName = Literal[
    "in_channels",
    "out_channels",
    "groups",
    "num_features",
    "in_features",
    "out_features",
    "num_heads",
    "attn_dim",
]
ModuleDimensions = dict[str, dict[DimensionName, Annotated[int, Field(ge=1, le=1_000_000)]]]
Initialization = Literal["random", "pretrained", "checkpoint"]
"""A network's first weights: random, the architecture's published ones, or a file of the user's."""
LayerPrecision = Literal["int8", "weights", "float"]
"""int8 weights and activations; int8 weights with float32 arithmetic; or float32 throughout."""


HeadActivation = Literal["relu", "none", "gelu", "silu"]


class CustomHead(BaseModel):
    """The linear layers that replace an architecture's head, the module named `module`."""

    model_config = ConfigDict(frozen=True)

    module: str
    hidden_widths: Annotated[list[Annotated[int, Field(ge=1, le=65_536)]], Field(max_length=8)]
    activation: HeadActivation = "relu"
    """The function after each hidden layer."""


class ModelMetadata(BaseModel):
    """A model's architecture, preprocessing, classes, quantization plan and provenance."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    format: Literal[1] = 1
    arch: Annotated[str, Field(pattern=r"^(torchvision:|transformers:)?[\w.-]+$")]
    """A registered architecture, or `factory` if only the user's code can build the network."""
    factory_digest: str | None = None
    transformers_config: dict[str, Any] | None = None
    """The `config.json` that builds a `transformers:` architecture."""
    custom_head: CustomHead | None = None
    hub_revision: str | None = None
    """`REPOSITORY@COMMIT` of the weights that were downloaded from the Hugging Face Hub."""
    width: Width | None = None
    image_size: ImageSize
    mean: RgbValues
    std: RgbValues
    classes: list[str]
    shapes: ModuleDimensions = {}
    """The dimensions of a pruned network, by module name."""
    layer_modes: dict[str, LayerPrecision] | None = None
    """The precision of each layer of a quantized model, by weight name."""
    int4_layers: list[str] = Field(
        default=[], validation_alias="narrow_layers", serialization_alias="narrow_layers"
    )
    """The keys of `layer_modes` whose weights are stored in int4."""
    calibration_temperature: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """The divisor of the network's logits that is folded into the head of the exported files."""
    unsure_below: Annotated[float, Field(ge=0, le=1)] | None = None
    """The confidence below which a prediction is `unsure`."""
    outlier_detector: OutlierDetector | None = None
    logit_range: tuple[float, float] | None = None
    """The range of the calibrated logits, for formats whose output is int8."""
    initialization: Initialization | None = None
    """None if it was not recorded."""
    lineage: list[str] = []
    licences: list[str] = []
    training_data: str | None = None
    """Fingerprint of the only dataset it was trained on; None if that is unknown or there were several."""

    def find_input_zero_point(self) -> int | None:
        """Return the pixel value that normalizes to 0, if one uint8 quantization equals the normalization.

        Otherwise the result is None, and a quantized model normalizes its input in a separate layer.
        """
        if len(set(self.mean)) > 1 or len(set(self.std)) > 1:
            return None
        zero_point = 255 * self.mean[0]
        return round(zero_point) if abs(zero_point - round(zero_point)) < 1e-4 else None

    def get_calibration(self) -> Calibration:
        """Return the fields that validation fits. They are valid only for the weights stored with them."""
        return Calibration(
            calibration_temperature=self.calibration_temperature,
            unsure_below=self.unsure_below,
            outlier_detector=self.outlier_detector,
            logit_range=self.logit_range,
        )


def format_licence(arch: str, licence: str | None) -> str:
    """Return the entry of `ModelMetadata.licences` for the pretrained weights of `arch`."""
    return f"{arch} weights: {licence or 'see their publisher'}"
