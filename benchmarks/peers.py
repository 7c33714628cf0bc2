"""Third-party quantizers, each configured as its documentation recommends.

Each takes a model directory and uint8 calibration images of shape (N, H, W, 3), and writes an ONNX file with
the input, output and metadata of a plantcompress model. A library is imported only when its quantizer runs.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import torch

from plantcompress.images import ImageArray
from plantcompress.models.model import NormalizedInputModule, get_dynamic_batch_shapes
from plantcompress.models.serialization import load_model


def quantize_with_onnxruntime(model_directory: Path, images: ImageArray, output_file: Path) -> None:
    """Apply static quantization with per-channel weights and uint8 activations."""
    from onnxruntime import quantization

    batches = iter(np.array_split(images, len(images) // 8))

    class CalibrationReader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, ImageArray] | None:
            batch = next(batches, None)
            return None if batch is None else {"image": batch}

    preprocessed_file = output_file.with_suffix(".preprocessed")
    onnx.save(_load_annotated_model(model_directory), output_file)
    quantization.quant_pre_process(output_file, preprocessed_file, skip_symbolic_shape=True)
    quantization.quantize_static(
        preprocessed_file,
        output_file,
        CalibrationReader(),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        reduce_range=_can_int8_products_saturate(),
    )
    preprocessed_file.unlink()


def quantize_with_nncf(model_directory: Path, images: ImageArray, output_file: Path) -> None:
    """Apply NNCF's default quantization, with its transformer setting if the model has attention."""
    import nncf

    model = _load_annotated_model(model_directory)
    has_attention = any(node.op_type == "Softmax" for node in model.graph.node)
    model_type = nncf.ModelType.TRANSFORMER if has_attention else None
    dataset = nncf.Dataset([{"image": image[None]} for image in images])
    overflow_fix = nncf.OverflowFix.ENABLE if _can_int8_products_saturate() else None
    quantized_model = nncf.quantize(
        model,
        dataset,
        subset_size=len(images),
        model_type=model_type,
        advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=overflow_fix),
    )
    onnx.save(quantized_model, output_file)


def quantize_with_neural_compressor(model_directory: Path, images: ImageArray, output_file: Path) -> None:
    """Apply the default static quantization to the torch network, and export it with `torch.onnx`."""
    from neural_compressor.torch.export import export
    from neural_compressor.torch.quantization import convert, get_default_static_config, prepare

    model = load_model(model_directory)
    example_inputs = (model.create_blank_images(),)
    graph = export(
        NormalizedInputModule(model).eval(),
        example_inputs=example_inputs,
        dynamic_shapes=get_dynamic_batch_shapes(),
    )
    graph = prepare(graph, get_default_static_config())
    with torch.no_grad():
        for batch in torch.from_numpy(images).split(16):
            graph(batch)
    program = torch.onnx.export(
        convert(graph),
        example_inputs,
        input_names=["image"],
        output_names=["logits"],
        dynamic_shapes=get_dynamic_batch_shapes(),
        verbose=False,
    )
    if program is None:
        raise RuntimeError(f"torch.onnx.export returned no program for {model_directory}.")
    onnx_model = program.model_proto
    onnx_model.metadata_props.extend(onnx.load(model_directory / "model.onnx").metadata_props)
    onnx.save(onnx_model, output_file)


def _can_int8_products_saturate() -> bool:
    """Return whether this is an x86 CPU without VNNI, for which the peers recommend 7-bit weights."""
    capabilities = torch.cpu.get_capabilities()
    has_vnni = capabilities.get("avx512_vnni") or capabilities.get("avx_vnni")
    return bool(capabilities.get("avx2")) and not has_vnni


def _load_annotated_model(model_directory: Path) -> onnx.ModelProto:
    """Add the node names and tensor shapes that the quantizers require and plantcompress files omit."""
    model = onnx.load(model_directory / "model.onnx")
    for index, node in enumerate(model.graph.node):
        node.name = f"n{index}"
    return onnx.shape_inference.infer_shapes(model)


PEER_QUANTIZERS: dict[str, Callable[[Path, ImageArray, Path], None]] = {
    "ONNX Runtime": quantize_with_onnxruntime,
    "NNCF": quantize_with_nncf,
    "neural-compressor": quantize_with_neural_compressor,
}
