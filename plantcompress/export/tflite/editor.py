"""Add tensors and operators to a TFLite model, and serialize it."""

from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike, NDArray

SCHEMA_VERSION = 3
FILE_IDENTIFIER = b"TFL3"
# Vector kernels read constants from flash at this alignment.
BUFFER_ALIGNMENT = 16
TENSOR_TYPES = {np.dtype(np.int8): schema.TensorType.INT8, np.dtype(np.int32): schema.TensorType.INT32}

QParams = tuple[float, int]
"""The scale and the zero point of an activation."""


class ModelEditor:
    """Edits the only subgraph of `model`, or of a new model. Tensors are referred to by index."""

    def __init__(self, model: schema.ModelT | None = None) -> None:
        self.model = model or schema.ModelT(
            version=SCHEMA_VERSION,
            operatorCodes=[],
            subgraphs=[schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])],
            # By convention, buffer 0 is empty and belongs to every activation.
            buffers=[schema.BufferT()],
        )
        self.subgraph = self.model.subgraphs[0]

    def get_shape(self, tensor: int) -> list[int]:
        return [int(size) for size in self.subgraph.tensors[tensor].shape]

    def get_qparams(self, tensor: int) -> QParams:
        quantization = self.subgraph.tensors[tensor].quantization
        return float(quantization.scale[0]), int(quantization.zeroPoint[0])

    def get_operator_name(self, operator: schema.OperatorT) -> str:
        """Return the name of a builtin operator, such as "CONV_2D"."""
        code = self.model.operatorCodes[operator.opcodeIndex]
        builtin_code = max(code.builtinCode, code.deprecatedBuiltinCode)
        return next(name for name, value in vars(schema.BuiltinOperator).items() if value == builtin_code)

    def add_activation(
        self, name: str, shape: Sequence[int], qparams: QParams | None, tensor_type: str = "INT8"
    ) -> int:
        """Add a tensor that an operator computes, and return its index. A float tensor has no `qparams`."""
        quantization = _create_quantization(*qparams) if qparams else None
        return self._add_tensor(name, shape, getattr(schema.TensorType, tensor_type), 0, quantization)

    def add_constant(
        self,
        name: str,
        values: NDArray[Any],
        scales: ArrayLike | None = None,
        zero_point: int = 0,
        channel_axis: int = 0,
        is_int4: bool = False,
    ) -> int:
        """Add int8 or int32 `values`, with one of `scales` for the tensor or for each index of its axis."""
        tensor_type = schema.TensorType.INT4 if is_int4 else TENSOR_TYPES[values.dtype]
        content = _pack_int4(values) if is_int4 else values.tobytes()
        quantization = None if scales is None else _create_quantization(scales, zero_point, channel_axis)
        return self._add_tensor(name, values.shape, tensor_type, self.add_buffer(content), quantization)

    def add_buffer(self, content: bytes) -> int:
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(content, np.uint8)))
        return len(self.model.buffers) - 1

    def add_operator(
        self, name: str, version: int, inputs: Sequence[int], output: int, options: object = None
    ) -> int:
        """Append the builtin operator `name`, and return `output`.

        `version` is that of the kernel that the tensor types need, so that an older runtime refuses the file.
        """
        operator = schema.OperatorT(
            opcodeIndex=self._get_or_add_operator_code(getattr(schema.BuiltinOperator, name), version),
            inputs=list(inputs),
            outputs=[output],
        )
        if options is not None:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
        self.subgraph.operators.append(operator)
        return output

    def serialize_model(self) -> bytes:
        builder = _SharingBuilder()
        builder.Finish(self.model.Pack(builder), FILE_IDENTIFIER)
        return bytes(builder.Output())

    def _add_tensor(
        self, name: str, shape: Sequence[int], tensor_type: int, buffer: int, quantization: object
    ) -> int:
        tensor = schema.TensorT(
            name=name,
            shape=np.array(shape, np.int32),
            type=tensor_type,
            buffer=buffer,
            quantization=quantization,
        )
        self.subgraph.tensors.append(tensor)
        return len(self.subgraph.tensors) - 1

    def _get_or_add_operator_code(self, builtin_code: int, version: int) -> int:
        codes = self.model.operatorCodes
        for index, code in enumerate(codes):
            if (code.builtinCode, code.version) == (builtin_code, version):
                return index
        codes.append(
            schema.OperatorCodeT(
                deprecatedBuiltinCode=builtin_code, builtinCode=builtin_code, version=version
            )
        )
        return len(codes) - 1


class _SharingBuilder(flatbuffers.Builder):
    """Aligns buffers, and stores equal shapes and zero points once: the latter take 8 bytes per channel.

    Scales and buffers are not shared, so that the size of a file does not depend on their values.
    """

    def __init__(self) -> None:
        super().__init__()
        self.vector_offsets: dict[tuple[str, bytes], int] = {}

    def CreateNumpyVector(self, values: NDArray[Any]) -> int:
        if values.dtype == np.uint8:
            self.Prep(BUFFER_ALIGNMENT, values.size)
        is_shared = values.dtype == np.int32 or (values.dtype == np.int64 and values.size > 1)
        if not is_shared:
            return int(super().CreateNumpyVector(values))
        key = (values.dtype.str, values.tobytes())
        if key not in self.vector_offsets:
            self.vector_offsets[key] = super().CreateNumpyVector(values)
        return self.vector_offsets[key]


def _create_quantization(scales: ArrayLike, zero_point: int, channel_axis: int = 0) -> object:
    scale_vector = np.array(scales, np.float32).ravel()
    return schema.QuantizationParametersT(
        scale=scale_vector,
        zeroPoint=np.full(len(scale_vector), zero_point, np.int64),
        quantizedDimension=channel_axis,
    )


def _pack_int4(values: NDArray[np.int8]) -> bytes:
    """Store two values in each byte, the first in the low nibble."""
    nibbles = np.pad(values.ravel(), (0, values.size % 2)).view(np.uint8) & 0x0F
    return (nibbles[::2] | nibbles[1::2] << 4).tobytes()
