"""Index arithmetic that turns other libraries' maps into libmoe's."""

import torch
from torch import Tensor


def positions(beside: Tensor, count: int) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=beside.device)


def scattered(places: Tensor, values: Tensor) -> Tensor:
    """out[places[i]] = values[i], where `places` is a permutation."""
    return torch.empty_like(values).scatter_(0, places, values)


def inverse(permutation: Tensor) -> Tensor:
    return scattered(permutation, positions(permutation, len(permutation)))
