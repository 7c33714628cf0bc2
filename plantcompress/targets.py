"""The deployment targets: what each one runs, and which files it adds to a model directory. Data only."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal


@dataclass(frozen=True, kw_only=True)
class Target:
    """A runtime for which `prune` and `quantize` meet their budgets."""

    name: str
    runtime: str
    """The value of `measure --runtime` that runs the deployed file: the name of this or another target."""
    file_names: tuple[str, ...] = ()
    """The files that are written from `model.onnx`. The first is the deployed file."""
    backend_name: str | None = None
    """The `TargetBackend` that writes and runs `file_names`, as "module:class"."""

    @property
    def is_full_integer(self) -> bool:
        """Whether every layer must compute in int8, because the files are written from the int8 layers."""
        return bool(self.file_names)


@dataclass(frozen=True)
class TargetFootprint:
    """The size of the deployed file (flash for `c`) and the RAM of one inference, in bytes."""

    size_bytes: int
    ram_bytes: int


TFLITE_FILE_NAME = "model.tflite"
C_FILE_NAMES = ("model.c", "model.h", "example.c")

LITERT_BACKEND_NAME = "plantcompress.evaluation.backends.litert:LiteRTBackend"
C_BACKEND_NAME = "plantcompress.evaluation.backends.c:CBackend"

TARGETS = {
    target.name: target
    for target in (
        Target(name="onnxruntime", runtime="onnxruntime"),
        Target(
            name="litert", runtime="litert", file_names=(TFLITE_FILE_NAME,), backend_name=LITERT_BACKEND_NAME
        ),
        # MediaPipe runs its models in LiteRT. It also sends usage metrics, so we never import it.
        Target(
            name="mediapipe",
            runtime="litert",
            file_names=(TFLITE_FILE_NAME,),
            backend_name=LITERT_BACKEND_NAME,
        ),
        Target(name="c", runtime="c", file_names=C_FILE_NAMES, backend_name=C_BACKEND_NAME),
    )
}

if TYPE_CHECKING:
    TargetName = str
else:
    TargetName = Literal[*TARGETS]
