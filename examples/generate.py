"""Generates text with a pretrained MoE model whose experts run on libmoe.

Usage: python examples/generate.py [PROMPT] [--model NAME]
"""

import argparse

import torch
from transformers import pipeline

import libmoe.transformers  # noqa: F401 (importing it registers "libmoe")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="The capital of France is")
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
arguments = parser.parse_args()

generator = pipeline(
    "text-generation",
    arguments.model,
    dtype=torch.bfloat16 if torch.cuda.is_available() else torch.float32,
    model_kwargs={"experts_implementation": "libmoe"},
)
print(generator(arguments.prompt, max_new_tokens=20, do_sample=False)[0]["generated_text"])
