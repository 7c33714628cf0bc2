"""The architecture registry: one entry for each architecture name.

To add an architecture, write its builder in `models/architectures/` and add an entry to
`BUILTIN_ARCHITECTURES`. Entries for timm and torchvision names are generated once and cached on disk, so
a lookup does not import torch.
"""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from plantcompress import cache
from plantcompress.errors import InputError, suggest_match
from plantcompress.recipe.config import RgbValues

if TYPE_CHECKING:
    from plantcompress.models.hub import HubFile

FACTORY_ARCH = "factory"
"""The `arch` stored for a network that only the user's code can build. It has no entry."""
TORCHVISION_PREFIX = "torchvision:"
TRANSFORMERS_PREFIX = "transformers:"
"""Followed by a `model_type`. The network is built from the config that is stored with its weights."""
HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w.-]*)?")
BUILDER_PACKAGE = "plantcompress.models.architectures"

# torchvision's networks with auxiliary heads, and the module names of those heads.
INCEPTION_NAMES = ("googlenet", "inception_v3")
AUXILIARY_HEAD_NAMES = ("aux1", "aux2", "AuxLogits")

IMAGENET_CLASS_COUNT = 1000
PLANTVILLAGE_CLASS_COUNT = 38

DEFAULT_FINE_TUNING_LR = 3e-4
# Self-supervised (DINO) features degrade at the learning rates that suit supervised ones.
SELF_SUPERVISED_LR_DIVISOR = 3

LEAFNET2_LICENCE = "CC BY-SA 4.0; their model card credits the pretraining images"
DINOV3_LICENCE = "DINOv3 License, which also binds models derived from them"


@dataclass(frozen=True)
class Normalization:
    """Per-channel statistics of input pixels scaled to [0, 1]."""

    mean: RgbValues
    std: RgbValues


IMAGENET_NORMALIZATION = Normalization(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
INCEPTION_NORMALIZATION = Normalization(mean=(0.5,) * 3, std=(0.5,) * 3)
CLIP_NORMALIZATION = Normalization(
    mean=(0.48145466, 0.4578275, 0.40821073), std=(0.26862954, 0.26130258, 0.27577711)
)
# A uint8 pixel is already the quantized form of this input, so a quantized file needs no float input step.
INTEGER_NORMALIZATION = Normalization(mean=(128 / 255,) * 3, std=(64 / 255,) * 3)


@dataclass(frozen=True, kw_only=True)
class Family:
    """Training defaults that the architectures of one family share."""

    is_convolutional: bool = False
    """True if the family trains from scratch at the learning rate of a batch-normalized CNN."""
    fine_tuning_lr: float = DEFAULT_FINE_TUNING_LR
    is_tiny: bool = False
    """True for pretrained networks so small that they fine-tune for more epochs, and with Muon."""


# The keys other than "small_cnn" and "leafnet2" are module names in timm and torchvision.
FAMILIES = {
    "small_cnn": Family(is_convolutional=True, fine_tuning_lr=1e-3),
    "leafnet2": Family(is_convolutional=True, fine_tuning_lr=2e-3, is_tiny=True),
    "resnet": Family(is_convolutional=True, fine_tuning_lr=8e-4),
    "efficientnet": Family(is_convolutional=True),
    "mobilenetv2": Family(is_convolutional=True),
    "mobilenetv3": Family(is_convolutional=True),
    "regnet": Family(is_convolutional=True),
    "densenet": Family(is_convolutional=True),
    "shufflenetv2": Family(is_convolutional=True),
    "convnext": Family(fine_tuning_lr=1e-4),
    "vision_transformer": Family(fine_tuning_lr=4e-5),
    "eva": Family(fine_tuning_lr=4e-5),
}


@dataclass(frozen=True, kw_only=True)
class FoundationWeights:
    """A foundation model's weights on the Hugging Face Hub, and the timm network that they load into."""

    timm_name: str
    repository: str
    filename: str = "model.safetensors"
    timm_arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ArchitectureEntry:
    """Everything that depends on an architecture's name."""

    name: str
    builder: str
    """`module:function` in `BUILDER_PACKAGE`. The function maps a `BuildConfig` to a network."""
    family: str
    has_weights: bool = False
    accepts_width: bool = False
    licence: str | None = None
    """The licence of the pretrained weights, if known."""
    hub_repository: str | None = None
    hub_filenames: Sequence[str] = ("model.safetensors",)
    """The names that the weights file may have in `hub_repository`, in order of preference."""
    foundation_weights: FoundationWeights | None = None
    normalization: Normalization = IMAGENET_NORMALIZATION
    default_image_size: int = 224
    default_class_count: int = IMAGENET_CLASS_COUNT
    """With `default_image_size`, the configuration for which the architecture's costs are published."""

    @property
    def is_convolutional(self) -> bool:
        return FAMILIES.get(self.family, Family()).is_convolutional

    @property
    def is_tiny(self) -> bool:
        return FAMILIES.get(self.family, Family()).is_tiny

    @property
    def fine_tuning_lr(self) -> float:
        """The peak AdamW learning rate for training that starts from pretrained weights."""
        lr = FAMILIES.get(self.family, Family()).fine_tuning_lr
        return lr / SELF_SUPERVISED_LR_DIVISOR if "dino" in self.name else lr


@dataclass(frozen=True, kw_only=True)
class BuildConfig:
    """The argument of every builder. `image_size` is in pixels; `width` multiplies channel counts."""

    entry: ArchitectureEntry
    class_count: int
    image_size: int
    width: float
    pretrained: bool
    hub_file: HubFile | None = None
    """The downloaded weights, if `pretrained` and the entry has a `hub_repository`."""
    transformers_config: dict[str, Any] | None = None


def _create_small_cnn_entry(name: str, builder: str, default_image_size: int = 224) -> ArchitectureEntry:
    """Create the entry of a CNN that has a `width` and no pretrained weights."""
    return ArchitectureEntry(
        name=name,
        builder=builder,
        family="small_cnn",
        accepts_width=True,
        normalization=INTEGER_NORMALIZATION,
        default_image_size=default_image_size,
        default_class_count=PLANTVILLAGE_CLASS_COUNT,
    )


def _create_leafnet2_entry(name: str) -> ArchitectureEntry:
    return ArchitectureEntry(
        name=name,
        builder="leafnet2:build_leafnet2",
        family="leafnet2",
        has_weights=True,
        licence=LEAFNET2_LICENCE,
        normalization=INTEGER_NORMALIZATION,
        default_image_size=128,
        default_class_count=PLANTVILLAGE_CLASS_COUNT,
    )


def _create_foundation_entry(
    name: str,
    *,
    family: str,
    licence: str,
    weights: FoundationWeights,
    normalization: Normalization = IMAGENET_NORMALIZATION,
) -> ArchitectureEntry:
    return ArchitectureEntry(
        name=name,
        builder="timm_networks:build_foundation_network",
        family=family,
        has_weights=True,
        licence=licence,
        hub_repository=weights.repository,
        hub_filenames=(weights.filename,),
        foundation_weights=weights,
        normalization=normalization,
    )


def _create_dinov3_vit_entry(name: str, timm_name: str) -> ArchitectureEntry:
    weights = FoundationWeights(
        timm_name=timm_name,
        repository=f"timm/{timm_name}.lvd1689m",
        # timm averages the patch tokens by default; the original models output the class token.
        timm_arguments={"global_pool": "token"},
    )
    return _create_foundation_entry(name, family="eva", licence=DINOV3_LICENCE, weights=weights)


def _create_dinov3_convnext_entry(name: str, timm_name: str) -> ArchitectureEntry:
    weights = FoundationWeights(timm_name=timm_name, repository=f"timm/{timm_name}.dinov3_lvd1689m")
    return _create_foundation_entry(name, family="convnext", licence=DINOV3_LICENCE, weights=weights)


BUILTIN_ARCHITECTURES = {
    entry.name: entry
    for entry in [
        _create_small_cnn_entry("leafnet", "leafnet:build_leafnet", default_image_size=128),
        _create_leafnet2_entry("leafnet2-xs"),
        _create_leafnet2_entry("leafnet2-s"),
        _create_leafnet2_entry("leafnet2-m"),
        _create_small_cnn_entry("diseasedcnn-lite", "diseasedcnn:build_diseasedcnn_lite"),
        _create_small_cnn_entry("deepcnn", "diseasedcnn:build_deepcnn"),
        ArchitectureEntry(
            name="diseasedcnn",
            builder="diseasedcnn:build_diseasedcnn",
            family="resnet",
            has_weights=True,
            licence="apache-2.0",
            hub_repository="timm/resnet50.a1_in1k",
            default_class_count=PLANTVILLAGE_CLASS_COUNT,
        ),
        _create_foundation_entry(
            "bioclip-2",
            family="vision_transformer",
            licence="MIT",
            weights=FoundationWeights(
                timm_name="vit_large_patch14_clip_224",
                repository="imageomics/bioclip-2",
                filename="open_clip_model.safetensors",
            ),
            normalization=CLIP_NORMALIZATION,
        ),
        _create_foundation_entry(
            "plantclef-2024",
            family="vision_transformer",
            licence="see Pl@ntNet's model card",
            weights=FoundationWeights(
                timm_name="vit_base_patch14_reg4_dinov2",
                repository="PlantNet/vit_base_patch14_reg4_dinov2_lvd142m.pc24_all",
            ),
        ),
        _create_foundation_entry(
            "dinov2-s",
            family="vision_transformer",
            licence="Apache-2.0",
            weights=FoundationWeights(
                timm_name="vit_small_patch14_dinov2", repository="timm/vit_small_patch14_dinov2.lvd142m"
            ),
        ),
        _create_dinov3_vit_entry("dinov3-vit-l", "vit_large_patch16_dinov3"),
        _create_dinov3_vit_entry("dinov3-vit-s", "vit_small_patch16_dinov3"),
        _create_dinov3_vit_entry("dinov3-vit-s-plus", "vit_small_plus_patch16_dinov3"),
        _create_dinov3_convnext_entry("dinov3-convnext-t", "convnext_tiny"),
        _create_dinov3_convnext_entry("dinov3-convnext-s", "convnext_small"),
    ]
}


def is_hub_id(name: str) -> bool:
    """Return whether `name` is `OWNER/NAME` or `OWNER/NAME@REVISION`: a transformers model on the hub."""
    return HUB_ID_PATTERN.fullmatch(name) is not None


def is_transformers_arch(name: str) -> bool:
    return is_hub_id(name) or name.startswith(TRANSFORMERS_PREFIX)


def _create_transformers_entry(name: str) -> ArchitectureEntry:
    """Create the entry of a hub id or a `model_type`. An unknown family gets the low rates of a ViT."""
    compact_name = re.sub(r"[-_]", "", name.lower())
    family = next((family for family in FAMILIES if family in compact_name), "vision_transformer")
    # The default image processor of ViT, DeiT and BEiT, for a directory that has none.
    has_vit_processor = name.removeprefix(TRANSFORMERS_PREFIX) in ("vit", "deit", "beit")
    return ArchitectureEntry(
        name=name,
        builder="transformers_networks:build_transformers_network",
        family=family,
        has_weights=is_hub_id(name),
        normalization=INCEPTION_NORMALIZATION if has_vit_processor else IMAGENET_NORMALIZATION,
    )


def find_architecture(name: str) -> ArchitectureEntry | None:
    """Return the entry for `name`, or None. A built-in name does not load the library entries."""
    if is_transformers_arch(name):
        return _create_transformers_entry(name)
    return BUILTIN_ARCHITECTURES.get(name) or _load_library_entries().get(name)


def get_architecture(name: str) -> ArchitectureEntry:
    """Return the entry for `name`, or raise `InputError` with the closest known name."""
    entry = find_architecture(name)
    if entry is None:
        raise InputError(f'Unknown architecture "{name}". {suggest_match(name, list_architectures())}')
    return entry


def list_architectures() -> list[str]:
    """Return the names of all built-in, timm and torchvision architectures."""
    return [*BUILTIN_ARCHITECTURES, *_load_library_entries()]


def list_width_architectures() -> list[str]:
    """Return the names of the architectures that accept `width`."""
    return [name for name, entry in BUILTIN_ARCHITECTURES.items() if entry.accepts_width]


@functools.cache
def _load_library_entries() -> dict[str, ArchitectureEntry]:
    """Return the timm and torchvision entries by name, from the disk cache if it has them."""
    cache_key = cache.hash_source_code(("models",), ("timm", "torchvision"))
    text = cache.get_or_compute_text(
        "architectures", cache_key, lambda: json.dumps(_list_timm_records() + _list_torchvision_records())
    )
    entries = {}
    for record in json.loads(text):
        if "mean" in record:
            record["normalization"] = Normalization(tuple(record.pop("mean")), tuple(record.pop("std")))
        entries[record["name"]] = ArchitectureEntry(**record)
    return entries


def _list_timm_records() -> list[dict[str, Any]]:
    """Return the entry fields of every timm name, with and without its pretrained tags, as JSON values."""
    import timm
    from timm.models._hub import HF_WEIGHTS_NAME, _get_safe_alternatives

    records = []
    for family in timm.list_modules():
        for name in timm.list_models(module=family) + timm.list_models(module=family, include_tags=True):
            record = {
                "name": name,
                "builder": "timm_networks:build_timm_network",
                "family": family,
                "has_weights": timm.is_model_pretrained(name),
            }
            pretrained_config = timm.get_pretrained_cfg(name)
            if pretrained_config is not None:
                record["licence"] = pretrained_config.license
                record["mean"] = pretrained_config.mean
                record["std"] = pretrained_config.std
                record["default_image_size"] = pretrained_config.input_size[-1]
                filename = pretrained_config.hf_hub_filename or HF_WEIGHTS_NAME
                record["hub_repository"] = pretrained_config.hf_hub_id
                record["hub_filenames"] = [*_get_safe_alternatives(filename), filename]
            records.append(record)
    return records


def _list_torchvision_records() -> list[dict[str, Any]]:
    """Return the entry fields of every torchvision classifier as JSON values."""
    import torchvision

    records = []
    for name in torchvision.models.list_models(torchvision.models):
        transform = torchvision.models.get_model_weights(name).DEFAULT.transforms()
        # These pretrained networks convert ImageNet's normalization to their own in their forward pass.
        normalization = INCEPTION_NORMALIZATION if name in INCEPTION_NAMES else transform
        records.append(
            {
                "name": TORCHVISION_PREFIX + name,
                "builder": "torchvision_networks:build_torchvision_network",
                "family": torchvision.models.get_model_builder(name).__module__.rpartition(".")[2],
                "has_weights": True,
                "mean": normalization.mean,
                "std": normalization.std,
            }
        )
    return records
