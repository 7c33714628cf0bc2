"""Match a checkpoint's tensors to a network strictly, and load them."""

from pathlib import Path
from typing import Any

from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from plantcompress.errors import InputError
from plantcompress.formats.model_metadata import CustomHead
from plantcompress.models.checkpoint_file import EMA_PATTERN, Checkpoint, StateDict, read_checkpoint
from plantcompress.models.custom_head import find_head_module, install_custom_head, list_linear_layers
from plantcompress.models.head import find_output_layers
from plantcompress.models.layouts import convert_to_timm_layout
from plantcompress.models.model import Model
from plantcompress.models.registry import AUXILIARY_HEAD_NAMES, FACTORY_ARCH


def load_weights(network: nn.Module, file: Path, new_head: str) -> None:
    """Load the pretrained encoder in `file` into `network`, whose head is the module named `new_head`."""
    load_encoder_weights(network, read_checkpoint(file), (new_head,))


def load_encoder_weights(network: nn.Module, checkpoint: Checkpoint, head_names: tuple[str, ...]) -> None:
    """Load every tensor outside the modules `head_names`, or raise `InputError` if a key or a shape differs.

    The checkpoint's own head is ignored, and its position embedding is resampled to the network's input size.
    """
    file = checkpoint.file
    state_dict = convert_to_timm_layout(checkpoint.state_dict, network, file)
    expected = _omit_modules(_omit_step_counters(network.state_dict()), head_names)
    state_dict, _ = _select_network_tensors(state_dict, expected, file)
    state_dict = _omit_modules(state_dict, head_names)
    if list_linear_layers(_omit_keys(state_dict, expected)):
        state_dict = {key: tensor for key, tensor in state_dict.items() if key in expected}
    if "pos_embed" in state_dict and hasattr(network, "num_prefix_tokens"):
        state_dict["pos_embed"] = _resample_position_embedding(state_dict["pos_embed"], network)
    _load_tensors(network, state_dict, expected, file)


def load_trained_weights(model: Model, checkpoint: Checkpoint) -> Model:
    """Load all of `checkpoint` into `model`, whose head is replaced if the checkpoint has another one."""
    network = model.network
    file = checkpoint.file
    expected = _omit_step_counters(network.state_dict())
    state_dict = convert_to_timm_layout(checkpoint.state_dict, network, file)
    state_dict, outer_tensors = _select_network_tensors(state_dict, expected, file)
    matched = {key: tensor for key, tensor in state_dict.items() if _fits_network(key, tensor, expected)}
    if model.metadata.arch != FACTORY_ARCH and len(matched) < len(expected):
        output_layers = find_output_layers(network, model.create_example_input())
        # The stored head is under the output layer's name, under its parent's, or beside the encoder.
        for scope in (output_layers[-1], output_layers[-1].rpartition(".")[0]):
            encoder_tensors = _omit_modules(matched, (scope,))
            head_tensors = _omit_keys(state_dict, encoder_tensors) or outer_tensors
            converted = _convert_head(model, output_layers[-1], list_linear_layers(head_tensors))
            if converted is not None:
                model, head_tensors = converted
                state_dict = encoder_tensors | head_tensors
                expected = _omit_step_counters(network.state_dict())
                break
    _load_tensors(network, state_dict, expected, file)
    return model


def assign_tensors(network: nn.Module, tensors: StateDict) -> None:
    """Call `load_state_dict` with the network's own module versions, which MNASNet requires."""
    versioned_tensors = network.state_dict()
    versioned_tensors.clear()
    versioned_tensors.update(tensors)
    network.load_state_dict(versioned_tensors)


def omit_auxiliary_heads(state_dict: StateDict, expected: StateDict) -> StateDict:
    """Omit the training-only heads of GoogLeNet and Inception, unless `expected` has them."""
    unused_tensors = _omit_keys(state_dict, expected | _omit_modules(state_dict, AUXILIARY_HEAD_NAMES))
    return _omit_keys(state_dict, unused_tensors)


def _convert_head(
    model: Model, output_layer: str, layers: list[tuple[Tensor, Tensor]]
) -> tuple[Model, StateDict] | None:
    """Give `model` a head with the shapes of `layers`, in place, and return their tensors under its keys.

    Returns None if `layers` do not map the network's features to its classes.
    """
    class_count = len(model.metadata.classes)
    if not layers or len(layers[-1][0]) != class_count:
        return None
    module_name = find_head_module(model.network, output_layer, input_width=layers[0][0].shape[1])
    if module_name is None:
        return None
    head_keys = list(model.network.get_submodule(module_name).state_dict(prefix=f"{module_name}."))
    tensors = [tensor for layer in layers for tensor in layer]
    if [model.network.get_parameter(key).shape for key in head_keys] != [tensor.shape for tensor in tensors]:
        head = CustomHead(module=module_name, hidden_widths=[len(weight) for weight, _ in layers[:-1]])
        install_custom_head(model.network, head, class_count)
        model = model.update(custom_head=head)
        head_keys = list(model.network.get_submodule(module_name).state_dict(prefix=f"{module_name}."))
    return model, dict(zip(head_keys, tensors, strict=True))


def _fits_network(key: str, tensor: Tensor, expected: StateDict) -> bool:
    return key in expected and tensor.shape == expected[key].shape


def _omit_keys(state_dict: StateDict, omitted: StateDict) -> StateDict:
    return {key: tensor for key, tensor in state_dict.items() if key not in omitted}


def _omit_modules(state_dict: StateDict, module_names: tuple[str, ...]) -> StateDict:
    prefixes = tuple(f"{name}." for name in module_names)
    return {key: tensor for key, tensor in state_dict.items() if not key.startswith(prefixes)}


def _omit_step_counters(state_dict: StateDict) -> StateDict:
    return {key: tensor for key, tensor in state_dict.items() if not key.endswith("num_batches_tracked")}


def _select_network_tensors(
    state_dict: StateDict, expected: StateDict, file: Path
) -> tuple[StateDict, StateDict]:
    """Return the tensors under the prefix of the `expected` keys, without it, and all other tensors."""
    state_dict = _omit_step_counters(state_dict)
    prefix = _find_key_prefix(state_dict, expected, file)
    inner_tensors = {key: tensor for key, tensor in state_dict.items() if key.startswith(prefix)}
    network_tensors = {key.removeprefix(prefix): tensor for key, tensor in inner_tensors.items()}
    return omit_auxiliary_heads(network_tensors, expected), _omit_keys(state_dict, inner_tensors)


def _find_key_prefix(state_dict: StateDict, expected: StateDict, file: Path) -> str:
    """Return the prefix, such as "module.", that has the most `expected` keys. EMA weights are preferred."""
    first_key = next(iter(expected))
    prefixes = [
        key.removesuffix(first_key) for key in state_dict if key == first_key or key.endswith(f".{first_key}")
    ]
    key_counts = {prefix: sum(prefix + key in state_dict for key in expected) for prefix in prefixes}
    best_prefixes = [prefix for prefix in prefixes if key_counts[prefix] == max(key_counts.values())]
    best_prefixes = [prefix for prefix in best_prefixes if EMA_PATTERN.search(prefix)] or best_prefixes
    if len(best_prefixes) > 1 and 2 * key_counts[best_prefixes[0]] > len(expected):
        raise InputError(
            f'{file}: contains two networks, under the prefixes "{best_prefixes[0]}" and '
            f'"{best_prefixes[1]}". Save the state dict of only one.'
        )
    return best_prefixes[0] if best_prefixes else ""


def _load_tensors(network: nn.Module, state_dict: StateDict, expected: StateDict, file: Path) -> None:
    """Load `state_dict`, or raise `InputError` unless it has exactly the keys and shapes of `expected`."""
    hint = "Check `arch` and the number of `classes`, or build a custom network with `factory`."
    for problem, keys in (
        ("missing", list(_omit_keys(expected, state_dict))),
        ("unexpected", list(_omit_keys(state_dict, expected))),
    ):
        if keys:
            raise InputError(f'{file}: {problem} keys: {len(keys)}, such as "{keys[0]}". {hint}')
    for key, tensor in expected.items():
        if state_dict[key].shape != tensor.shape:
            raise InputError(
                f'{file}: "{key}" has shape {list(state_dict[key].shape)}; expected {list(tensor.shape)}. '
                "Check `arch`, `image_size` and the number of `classes`."
            )
    assign_tensors(network, network.state_dict() | state_dict)


def _resample_position_embedding(position_embedding: Tensor, vit: Any) -> Tensor:
    """Interpolate a [1, tokens, width] embedding from its pretraining input size to that of `vit`."""
    prefix_token_count = 0 if getattr(vit, "no_embed_class", False) else vit.num_prefix_tokens
    return resample_abs_pos_embed(
        position_embedding, new_size=vit.patch_embed.grid_size, num_prefix_tokens=prefix_token_count
    )
