"""Convert the key layouts of other libraries' checkpoints to timm's."""

import io
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch
from torch import nn

from plantcompress.errors import InputError
from plantcompress.models.checkpoint_file import StateDict

# Each key identifies a checkpoint layout that timm's own filters convert.
FOREIGN_LAYOUT_KEYS = (
    "visual.class_embedding",  # open_clip
    "mask_token",  # DINOv2
    "storage_tokens",  # DINOv3 ViT
    "downsample_layers.0.0.weight",  # DINOv3 ConvNeXt
)
TRANSFORMERS_LAYOUT_KEY = "embeddings.cls_token"
# Applied in order to the keys of a ViT or DINOv2 that transformers saved.
TRANSFORMERS_REPLACEMENTS = {
    r"^(vit|dinov2)\.": "",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.": "",
    r"^(encoder\.layer|layers)\.": "blocks.",
    r"attention\.(?:attention\.)?([qkv])(?:uery|ey|alue|_proj)": r"attn.\1",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    r"^layernorm\.": "norm.",
    r"^classifier\.": "head.",
}
UNUSED_TRANSFORMERS_PREFIXES = ("mask_token", "pooler.")


def convert_to_timm_layout(state_dict: StateDict, network: nn.Module, file: Path) -> StateDict:
    """Convert `state_dict` for `network` if it has a known layout that `network` does not have."""
    network_keys = network.state_dict().keys()
    if "cls_token" in network_keys and any(key.endswith(TRANSFORMERS_LAYOUT_KEY) for key in state_dict):
        return _convert_transformers_vit(state_dict)
    layout_key = next((key for key in FOREIGN_LAYOUT_KEYS if key in state_dict), None)
    if layout_key is None or layout_key in network_keys:
        return state_dict
    timm_module = sys.modules[type(network).__module__]
    try:
        with redirect_stdout(io.StringIO()):  # timm prints the keys that it skips.
            return dict(timm_module.checkpoint_filter_fn(state_dict, network))
    except AttributeError, KeyError, RuntimeError:
        raise InputError(
            f'{file}: key "{layout_key}" belongs to a different architecture. Check `arch`.'
        ) from None


def _convert_transformers_vit(state_dict: StateDict) -> StateDict:
    for pattern, replacement in TRANSFORMERS_REPLACEMENTS.items():
        state_dict = {re.sub(pattern, replacement, key): tensor for key, tensor in state_dict.items()}
    for query_key in [key for key in state_dict if ".attn.q." in key]:
        part_keys = [query_key.replace(".q.", f".{part}.") for part in "qkv"]
        parts = [state_dict.pop(key) for key in part_keys if key in state_dict]
        state_dict[query_key.replace(".q.", ".qkv.")] = torch.cat(parts)
    return {
        key: tensor for key, tensor in state_dict.items() if not key.startswith(UNUSED_TRANSFORMERS_PREFIXES)
    }
