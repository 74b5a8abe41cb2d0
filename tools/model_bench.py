#!/usr/bin/env python3
"""Times a training step and generate() of a Qwen3-30B-A3B cut to a few layers, with random weights.

One model runs under each experts implementation of transformers in turn, after its logits have been
checked against the default's. The vocabulary shrinks with the depth, so that the output head has
the same share of the work as in the full model.
"""

import argparse
import functools
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from transformers.integrations import sonicmoe as sonicmoe_hook

import libmoe.transformers  # noqa: F401 (importing it registers "libmoe")

FULL_LAYERS, FULL_VOCABULARY = 48, 151936
DEFAULT = "grouped_mm"  # generate() decodes this one with "batched_mm"
TRAINING_BATCH = (4, 4096)
GENERATE_BATCHES, PROMPT, NEW_TOKENS = (1, 32), 512, 32
# Of the median token's logits. In bf16 a few tokens with nearly tied experts always differ.
TOLERANCE = 0.03


def build(layers: int) -> Any:
    config = Qwen3MoeConfig.from_dict(
        {
            "vocab_size": FULL_VOCABULARY * layers // FULL_LAYERS // 128 * 128,
            "num_hidden_layers": layers,
            "hidden_size": 2048,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "moe_intermediate_size": 768,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "norm_topk_prob": True,
        }
    )
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # With the stock embeddings, untrained attention sends every token to the same experts.
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    return model


def prefer_installed_sonicmoe() -> None:
    """Points transformers at the sonic-moe package, if there is one, instead of the model hub."""
    if importlib.util.find_spec("sonicmoe"):
        sonicmoe_hook._SONICMOE = sonicmoe_hook.SonicMoE(
            importlib.import_module("sonicmoe.enums").ActivationType,
            importlib.import_module("sonicmoe.functional").moe_general_routing_inputs,
        )


@torch.no_grad()
def select(model: Any, name: str) -> None:
    """Switches the implementation. SonicMoE gets its default layout: gate and up interleaved."""
    if name == "sonicmoe":
        prefer_installed_sonicmoe()
    model.set_experts_implementation(name)
    for layer in model.model.layers:
        experts, concatenated = layer.mlp.experts, name != "sonicmoe"
        if experts.is_concatenated != concatenated:
            halves = experts.gate_up_proj.unflatten(1, (-1, 2) if concatenated else (2, -1))
            experts.gate_up_proj.copy_(halves.transpose(1, 2).flatten(1, 2))
            experts.is_concatenated = concatenated


def milliseconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


def measure(model: Any, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> list[float]:
    """One step's time and peak GiB, then the time of one generate() at each batch size."""

    def step() -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    model.train()
    torch.cuda.reset_peak_memory_stats()
    figures = [milliseconds(step), torch.cuda.max_memory_allocated() / 2**30]
    model.eval()
    for batch in GENERATE_BATCHES:
        prompts = tokens.view(-1, PROMPT)[:batch]
        generate = functools.partial(model.generate, prompts, max_new_tokens=NEW_TOKENS)
        figures.append(milliseconds(generate))
    return figures


@torch.no_grad()
def checked(model: Any, tokens: torch.Tensor, names: list[str]) -> Iterator[str]:
    """The implementations that load. One that gives other logits than the default ends the run."""

    def logits(name: str) -> Any:
        select(model, name)
        return model(tokens).logits[0].float()

    expected = logits(DEFAULT)
    for name in names:
        try:
            error = ((logits(name) - expected).norm(dim=1) / expected.norm(dim=1)).median()
        except ImportError as reason:
            print(f"Leaving out {name}: {reason}")
            continue
        if not error <= TOLERANCE:
            raise SystemExit(f"{name}: the logits differ from {DEFAULT}'s by {error:.3g}")
        yield name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[DEFAULT, "libmoe", "sonicmoe"])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")

    torch.manual_seed(0)
    model = build(arguments.layers)
    tokens = torch.randint(model.config.vocab_size, TRAINING_BATCH, device="cuda")
    # A rate of zero does all the work, and leaves the next implementation the same model.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    # Decoding is bound by the host, whose speed drifts, so the implementations take turns.
    rounds: dict[str, list[list[float]]] = {n: [] for n in checked(model, tokens, arguments.names)}
    for _ in range(1 + arguments.repeats):
        for name, figures in rounds.items():
            select(model, name)
            figures.append(measure(model, optimizer, tokens))

    columns = ["Experts", "Step, ms", "Peak GiB"]
    columns += [f"generate(), batch {batch}, ms" for batch in GENERATE_BATCHES]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {arguments.layers} layers\n")
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for name, (_warm_up, *figures) in rounds.items():
        medians = (f"{statistics.median(column):.1f}" for column in zip(*figures, strict=True))
        print(f"| {name} |", " | ".join(medians), "|")


if __name__ == "__main__":
    main()
