"""Each foundation model loads a checkpoint in its publisher's layout, written here with a single block."""

import re
from dataclasses import replace

import pytest
import timm
import torch
from safetensors.torch import save_file

from plantcompress.errors import InputError
from plantcompress.models import builder
from plantcompress.models.builder import create_model, validate_forward_pass
from plantcompress.models.checkpoints import load_weights
from plantcompress.models.hub import HubFile
from plantcompress.models.registry import BUILTIN_ARCHITECTURES

CLASSES = list("abc")


def rename_keys(state_dict, replacements):
    """Apply each regular expression replacement to every key, in order."""
    for pattern, replacement in replacements.items():
        state_dict = {re.sub(pattern, replacement, key): tensor for key, tensor in state_dict.items()}
    return state_dict


def convert_to_open_clip(state_dict):
    state_dict["cls_token"] = state_dict["cls_token"][0, 0]
    state_dict["pos_embed"] = state_dict["pos_embed"][0]
    state_dict["proj"] = torch.zeros(1024, 768)
    replacements = {
        "^cls_token": "class_embedding",
        "^pos_embed": "positional_embedding",
        r"^patch_embed\.proj": "conv1",
        "^norm_pre": "ln_pre",
        r"^norm\.": "ln_post.",
        r"norm(\d)": r"ln_\1",
        r"qkv\.": "in_proj_",
        r"attn\.proj": "attn.out_proj",
        "fc1": "c_fc",
        "fc2": "c_proj",
        "^blocks": "transformer.resblocks",
        "^": "visual.",
    }
    text_encoder = {"logit_scale": torch.ones(()), "token_embedding.weight": torch.zeros(8, 768)}
    return rename_keys(state_dict, replacements) | text_encoder


def convert_to_plantclef(state_dict):
    return state_dict | {"head.weight": torch.zeros(7806, 768), "head.bias": torch.zeros(7806)}


def convert_to_dinov3_vit(state_dict):
    width = state_dict["cls_token"].shape[-1]
    replacements = {"reg_token": "storage_tokens", r"gamma_(\d)": r"ls\1.gamma", "fc1_g": "w1", "fc1_x": "w2"}
    if "blocks.0.mlp.fc1_g.weight" in state_dict:
        replacements["fc2"] = "w3"
    unused_tensors = {
        "mask_token": torch.zeros(1, width),
        "rope_embed.periods": torch.zeros(16),
        "blocks.0.attn.qkv.bias": torch.zeros(3 * width),
        "blocks.0.attn.qkv.bias_mask": torch.zeros(3 * width),
    }
    return rename_keys(state_dict, replacements) | unused_tensors


def convert_to_dinov3_convnext(state_dict):
    replacements = {
        "^stem": "downsample_layers.0",
        r"stages\.(\d)\.downsample": r"downsample_layers.\1",
        r"\.blocks": "",
        "conv_dw": "dwconv",
        r"mlp\.fc": "pwconv",
        r"^head\.norm": "norm",
    }
    state_dict = rename_keys(state_dict, replacements)
    return state_dict | {f"norms.3.{key}": state_dict[f"norm.{key}"].clone() for key in ("weight", "bias")}


LAYOUT_CONVERTERS = {
    "bioclip-2": convert_to_open_clip,
    "plantclef-2024": convert_to_plantclef,
    "dinov3-vit-l": convert_to_dinov3_vit,
    "dinov3-vit-s": convert_to_dinov3_vit,
    "dinov3-vit-s-plus": convert_to_dinov3_vit,
    "dinov3-convnext-t": convert_to_dinov3_convnext,
    "dinov3-convnext-s": convert_to_dinov3_convnext,
}


@pytest.mark.parametrize("arch", LAYOUT_CONVERTERS)
def test_published_checkpoint_reproduces_the_reference_features(arch, tmp_path, monkeypatch):
    entry = BUILTIN_ARCHITECTURES[arch]
    weights = entry.foundation_weights
    if entry.family == "convnext":
        depth_arguments = {"depths": (1, 1, 1, 1)}
        pooling_arguments = {}
    else:
        depth_arguments = {"depth": 1}
        pooling_arguments = {"global_pool": "token"}
    shallow_weights = replace(weights, timm_arguments=weights.timm_arguments | depth_arguments)
    monkeypatch.setitem(BUILTIN_ARCHITECTURES, arch, replace(entry, foundation_weights=shallow_weights))

    reference = timm.create_model(weights.timm_name, num_classes=0, **depth_arguments, **pooling_arguments)
    for parameter in reference.parameters():
        parameter.data.normal_(0, 0.05)
    checkpoint_file = tmp_path / "published.safetensors"
    save_file(LAYOUT_CONVERTERS[arch](dict(reference.state_dict())), checkpoint_file)
    downloads = []

    def record_download(repository, filenames):
        downloads.append((repository, *filenames))
        return HubFile(repository, commit="main", path=checkpoint_file)

    monkeypatch.setattr(builder, "download_hub_file", record_download)

    image_size = 518 if arch == "plantclef-2024" else 224
    model = create_model(arch, CLASSES, image_size, pretrained=True)
    images = torch.randn(1, 3, image_size, image_size)
    with torch.no_grad():
        features = model.network.forward_head(model.network.forward_features(images), pre_logits=True)
        assert torch.allclose(features, reference.eval()(images), atol=1e-5)
    assert downloads == [(weights.repository, weights.filename)]
    assert entry.licence in model.metadata.licences[0]
    assert model.metadata.mean[0] == (0.48145466 if arch == "bioclip-2" else 0.485)

    validate_forward_pass(create_model(arch, CLASSES, image_size=64, pretrained=True))
    with pytest.raises(InputError, match="`arch`"):
        load_weights(create_model("leafnet", CLASSES, image_size=32).network, checkpoint_file, new_head="10")
