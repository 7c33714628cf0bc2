"""Give a model the interface of MediaPipe's ImageClassifier: uint8 in, probabilities out, and metadata."""

import flatbuffers
from ai_edge_litert import schema_py_generated as schema

from plantcompress.export.tflite.editor import ModelEditor
from plantcompress.export.tflite.operators import INT8_MIN, INT8_VERSION
from plantcompress.inference.litert_session import LABELS_MEMBER, PROBABILITIES_OUTPUT

OUTLIER_LABELS_MEMBER = "outlier.txt"
METADATA_NAME = "TFLITE_METADATA"

# Constants of TFLite's metadata_schema.fbs. Its generated classes ship only in MediaPipe itself.
METADATA_IDENTIFIER = b"M001"
MODEL_SLOTS = {"subgraph_metadata": 3, "min_parser_version": 7}
SUBGRAPH_SLOTS = {"input_tensor_metadata": 2, "output_tensor_metadata": 3}
TENSOR_SLOTS = {"name": 0, "content": 3, "associated_files": 6}
CONTENT_SLOTS = {"content_properties_type": 0, "content_properties": 1}
IMAGE_PROPERTIES_SLOTS = {"color_space": 0}
ASSOCIATED_FILE_SLOTS = {"name": 0, "type": 2}
ENUM_FIELDS = ("content_properties_type", "color_space", "type")
IMAGE_PROPERTIES_TYPE = 2
RGB_COLOR_SPACE = 1
TENSOR_AXIS_LABELS_TYPE = 2


def adapt_for_mediapipe(editor: ModelEditor) -> None:
    """Replace the int8 input with uint8 pixels, and the int8 outputs with float32 probabilities and score."""
    subgraph = editor.subgraph
    (int8_image,) = subgraph.inputs
    scale, zero_point = editor.get_qparams(int8_image)
    subgraph.tensors[int8_image].name = "image/int8"
    image = editor.add_activation(
        "image", editor.get_shape(int8_image), (scale, zero_point - INT8_MIN), "UINT8"
    )
    editor.add_operator("QUANTIZE", 1, [image], int8_image)
    subgraph.operators.insert(0, subgraph.operators.pop())
    subgraph.inputs = [image]

    logits, *outlier_scores = [_add_dequantization(editor, output) for output in subgraph.outputs]
    probabilities = editor.add_activation(PROBABILITIES_OUTPUT, editor.get_shape(logits), None, "FLOAT32")
    editor.add_operator("SOFTMAX", 1, [logits], probabilities, schema.SoftmaxOptionsT(beta=1))
    subgraph.outputs = [probabilities, *outlier_scores]

    output_names = [subgraph.tensors[output].name for output in subgraph.outputs]
    label_files = dict(zip(output_names, (LABELS_MEMBER, OUTLIER_LABELS_MEMBER), strict=False))
    metadata = schema.MetadataT(METADATA_NAME, editor.add_buffer(_serialize_metadata(label_files)))
    editor.model.metadata = [*(editor.model.metadata or []), metadata]


def _add_dequantization(editor: ModelEditor, source: int) -> int:
    """Add a float32 copy of the tensor `source`, which passes its name to the copy."""
    tensor = editor.subgraph.tensors[source]
    output = editor.add_activation(tensor.name, editor.get_shape(source), None, "FLOAT32")
    tensor.name += "/int8"
    return editor.add_operator("DEQUANTIZE", INT8_VERSION, [source], output)


def _serialize_metadata(label_files: dict[str, str]) -> bytes:
    """Describe one RGB input, and the outputs, whose names are the keys of `label_files`."""
    builder = flatbuffers.Builder()

    def add_table(slots: dict[str, int], **fields: int) -> int:
        builder.StartObject(max(slots.values()) + 1)
        for name, value in fields.items():
            prepend_slot = (
                builder.PrependInt8Slot if name in ENUM_FIELDS else builder.PrependUOffsetTRelativeSlot
            )
            prepend_slot(slots[name], value, 0)
        return int(builder.EndObject())

    def add_vector(tables: list[int]) -> int:
        builder.StartVector(elemSize=4, numElems=len(tables), alignment=4)
        for table in reversed(tables):
            builder.PrependUOffsetTRelative(table)
        return int(builder.EndVector())

    def add_output(name: str, label_file: str) -> int:
        file = add_table(
            ASSOCIATED_FILE_SLOTS, name=builder.CreateString(label_file), type=TENSOR_AXIS_LABELS_TYPE
        )
        return add_table(TENSOR_SLOTS, name=builder.CreateString(name), associated_files=add_vector([file]))

    content = add_table(
        CONTENT_SLOTS,
        content_properties_type=IMAGE_PROPERTIES_TYPE,
        content_properties=add_table(IMAGE_PROPERTIES_SLOTS, color_space=RGB_COLOR_SPACE),
    )
    image = add_table(TENSOR_SLOTS, name=builder.CreateString("image"), content=content)
    subgraph = add_table(
        SUBGRAPH_SLOTS,
        input_tensor_metadata=add_vector([image]),
        output_tensor_metadata=add_vector([add_output(name, file) for name, file in label_files.items()]),
    )
    model = add_table(
        MODEL_SLOTS,
        subgraph_metadata=add_vector([subgraph]),
        min_parser_version=builder.CreateString("1.0.0"),
    )
    builder.Finish(model, METADATA_IDENTIFIER)
    return bytes(builder.Output())
