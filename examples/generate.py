"""Generates text with a pretrained MoE model whose experts run on libmoe."""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import libmoe.transformers  # noqa: F401 (importing it registers "libmoe")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="The capital of France is")
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
parser.add_argument("--tokens", type=int, default=20, help="how many to generate")
arguments = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model: Any = AutoModelForCausalLM.from_pretrained(
    arguments.model, dtype=dtype, experts_implementation="libmoe"
)
inputs = tokenizer(arguments.prompt, return_tensors="pt").to(device)
tokens = model.to(device).generate(**inputs, max_new_tokens=arguments.tokens, do_sample=False)
print(tokenizer.decode(tokens[0], skip_special_tokens=True, clean_up_tokenization_spaces=False))
