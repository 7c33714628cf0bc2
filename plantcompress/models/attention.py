"""Support for timm's attention blocks after heads are pruned."""

from typing import Any

import torch
from timm.layers import apply_rot_embed_cat
from timm.models.eva import EvaAttention
from torch import Tensor, nn
from torch.nn import functional


class PrunedRotaryAttention(EvaAttention):
    """`EvaAttention` for any head count.

    The base class reshapes the concatenated heads to the embedding width, which fails once one is removed.
    """

    qkv: nn.Linear

    def forward(
        self, x: Tensor, rope: Tensor | None = None, attn_mask: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        """Apply self-attention to `x`, of shape [batch, tokens, embedding width]."""
        qkv = self.qkv(x)
        if self.q_bias is not None and self.v_bias is not None:
            qkv = qkv + torch.cat([self.q_bias, torch.zeros_like(self.q_bias), self.v_bias])
        queries, keys, values = qkv.unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)

        def apply_rotary_embedding(heads: Tensor) -> Tensor:
            if rope is None:
                return heads
            prefix_tokens = heads[:, :, : self.num_prefix_tokens]
            patch_tokens = heads[:, :, self.num_prefix_tokens :]
            rotated_tokens = apply_rot_embed_cat(patch_tokens, rope, half=self.rotate_half)
            return torch.cat([prefix_tokens, rotated_tokens], dim=2).type_as(values)

        queries = apply_rotary_embedding(self.q_norm(queries))
        keys = apply_rotary_embedding(self.k_norm(keys))
        output = functional.scaled_dot_product_attention(
            queries, keys, values, attn_mask=attn_mask, is_causal=is_causal
        )
        return self.proj_drop(self.proj(output.transpose(1, 2).flatten(2)))


def patch_pruned_attention(network: nn.Module) -> None:
    """Convert each `EvaAttention` in `network` that has lost heads to `PrunedRotaryAttention`, in place."""
    for module in network.modules():
        if type(module) is EvaAttention and module.proj.in_features != module.proj.out_features:
            module.__class__ = PrunedRotaryAttention


def update_pruned_attention(attention: Any, removed_columns: list[int]) -> None:
    """Adapt the head count and separate biases of a block whose `proj` lost the inputs `removed_columns`."""
    width = attention.proj.in_features + len(removed_columns)
    kept_columns = sorted(set(range(width)) - set(removed_columns))
    for bias_name in ("q_bias", "k_bias", "v_bias"):
        bias = getattr(attention, bias_name, None)
        if bias is not None:
            bias.data = bias.data[kept_columns]
            bias.grad = None
    attention.num_heads = attention.num_heads * len(kept_columns) // width
    attention.attn_dim = len(kept_columns)
    patch_pruned_attention(attention)
