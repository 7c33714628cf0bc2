"""torch's TorchScript-based ONNX exporter, which is several times faster than the default one.

It records one execution and checks no guards, so its callers verify the result.
"""

import io
import warnings

import torch
from torch import Tensor, nn

# The latest that this exporter supports.
OPSET = 20


def export_with_torchscript(
    module: nn.Module,
    example_input: Tensor,
    *,
    input_name: str,
    output_names: list[str] | None = None,
    strict: bool,
) -> bytes:
    """Return `module` as a serialized ONNX model whose input has a dynamic batch size.

    If `strict`, a tensor that the module converts to a Python value raises `torch.jit.TracerWarning`.
    """
    stream = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        if strict:
            warnings.simplefilter("error", torch.jit.TracerWarning)
        torch.onnx.export(
            module,
            (example_input,),
            stream,  # type: ignore[arg-type]
            input_names=[input_name],
            output_names=output_names,
            dynamic_axes={input_name: {0: "batch"}},
            opset_version=OPSET,
            dynamo=False,
        )
    return stream.getvalue()
