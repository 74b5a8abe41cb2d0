"""An MoE layer as a module, and its load-balancing loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from libmoe._library import Error
from libmoe.torch._layer import layer
from libmoe.torch._options import Score
from libmoe.torch._tensors import HALVES, dense_rows

# The keywords of `layer`, but for those that the module gives itself.
_OPTIONS = (layer.__kwdefaults__ or {}).keys() - {"router_bias", "bias", "b1", "b2"}


def load_balancing_loss(logits: Tensor, counts: Tensor, score: Score = "softmax") -> Tensor:
    """The Switch Transformer's loss, from the results of `layer`. Even loads give 1.

    It is E times the sum, over experts, of their share of the slots times their mean share of a
    token's scores.
    """
    if logits.dim() != 2 or counts.shape != logits.shape[1:]:
        raise Error(
            f"load_balancing_loss: logits has shape {list(logits.shape)} and counts "
            f"{list(counts.shape)}, expected [T,E] and a count for each of all E experts"
        )
    if logits.dtype in HALVES:  # a sum over the tokens overflows float16
        logits = logits.float()
    if score == "softmax":
        shares = logits.softmax(-1)
    elif score == "sigmoid":
        shares = nn.functional.logsigmoid(logits).softmax(-1)
    elif score == "sqrt_softplus":
        # The floor keeps the root's gradient finite where softplus underflows.
        scores = nn.functional.softplus(logits).clamp(min=1e-30).sqrt()
        shares = scores / scores.sum(-1, keepdim=True)
    else:
        raise Error(f"load_balancing_loss: score is {score!r}: expected one of those of route")
    tokens, experts = logits.shape
    loads = counts / counts.sum().clamp(min=1)
    return (loads * shares.sum(0)).sum() * (experts / max(tokens, 1))


class SelectionBias(nn.Module):
    """A module whose buffer `bias` stays in f32, as 16 bits would round its small updates away."""

    bias: Tensor | None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = self.bias
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if before is not None and self.bias is not None and self.bias.dtype != before.dtype:
            self.bias = before.to(self.bias.device)
        return self


class MoE(SelectionBias):
    """A router and its experts. Calling it on x [..., hidden] returns (out, load-balancing loss).

    Args:
        hidden, width, experts, top_k: H, I, E and K.
        expert_biases: give the experts the parameters `b1` and `b2`.
        router_bias: give the router the parameter `router_bias`.
        selection_bias: keep an f32 buffer `bias`, added to the scores for the choice only.
            Balancing without a loss adjusts it between steps.
        options: any other keyword of `layer`, such as `renormalize=True`.
    """

    def __init__(
        self,
        hidden: int,
        width: int,
        experts: int,
        top_k: int,
        *,
        expert_biases: bool = False,
        router_bias: bool = False,
        selection_bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if unknown := options.keys() - _OPTIONS:
            raise Error(
                f"MoE has no option {', '.join(sorted(unknown))}; it has expert_biases, "
                f"router_bias, selection_bias, device, dtype, {', '.join(sorted(_OPTIONS))}"
            )
        if min(hidden, width, experts) < 1:
            raise Error(
                f"MoE: hidden, width and experts are {hidden, width, experts}, expected 1 or more"
            )

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        up_width = width if options.get("gate_layout") == "none" else 2 * width
        self.top_k = top_k
        self.options = options
        self.router = parameter(experts, hidden)
        self.w1 = parameter(experts, up_width, hidden)
        self.w2 = parameter(experts, hidden, width)
        self.router_bias = parameter(experts) if router_bias else None
        self.b1 = parameter(experts, up_width) if expert_biases else None
        self.b2 = parameter(experts, hidden) if expert_biases else None
        bias = torch.empty(experts, device=device, dtype=torch.float32) if selection_bias else None
        self.register_buffer("bias", bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws each weight as `nn.Linear` does, and zeroes the biases."""
        for weight in (self.router, self.w1, self.w2):
            bound = weight.shape[-1] ** -0.5
            nn.init.uniform_(weight, -bound, bound)
        for bias in (self.router_bias, self.b1, self.b2, self.bias):
            if bias is not None:
                nn.init.zeros_(bias)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        out, logits, counts = layer(
            dense_rows(x.reshape(-1, x.shape[-1])),
            self.router,
            self.w1,
            self.w2,
            self.top_k,
            router_bias=self.router_bias,
            bias=self.bias,
            b1=self.b1,
            b2=self.b2,
            **self.options,
        )
        loss = load_balancing_loss(logits, counts, self.options.get("score", "softmax"))
        return out.view(x.shape), loss

    def extra_repr(self) -> str:
        experts, hidden, width = self.w2.shape
        settings = {"hidden": hidden, "width": width, "experts": experts, "top_k": self.top_k}
        return ", ".join(f"{name}={value!r}" for name, value in (settings | self.options).items())
