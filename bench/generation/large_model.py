"""Writes a random model of Llama 3.2 1B's shape. Usage: large_model.py TOKENIZER_FOLDER FOLDER"""

import shutil
import sys
from pathlib import Path

import torch
import transformers


def main() -> None:
    tokenizer, folder = map(Path, sys.argv[1:])
    config = transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    model.to_empty(device="cpu").tie_weights()
    torch.manual_seed(0)
    for weights in model.parameters():
        weights.data.uniform_(*((-0.03, 0.03) if weights.dim() == 2 else (0.5, 1.5)))
    model.save_pretrained(folder)
    for file in tokenizer.glob("tokenizer*.json"):
        shutil.copy(file, folder)


main()
