"""FlagGems' fused softmax and top-k."""

import torch
from torch import Tensor

from libmoe.torch import _writers
from libmoe.torch._tensors import size

__all__ = ["topk_softmax"]

_SOFTMAX = {
    "score": "softmax",
    "scale": 1.0,
    "groups": 1,
    "keep_groups": None,
    "group_score": "max",
    "replay": False,
}


def topk_softmax(
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
) -> None:
    """Writes each token's largest probabilities, their experts, and k*T + t for each slot."""
    ids = topk_indices.view(torch.int32) if topk_indices.dtype == torch.uint32 else topk_indices
    weights = topk_weights
    if weights.dtype != torch.float32:
        weights = torch.empty_like(weights, dtype=torch.float32)
    _writers.route(
        _SOFTMAX,
        logits=gating_output,
        ids=ids,
        weights=weights,
        slot_numbers=token_expert_indices,
        top_k=size(token_expert_indices, 1),
        renormalize=renormalize,
    )
    if weights is not topk_weights:
        topk_weights.copy_(weights)
