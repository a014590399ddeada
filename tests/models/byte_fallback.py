"""Makes a tokenizer.json like those of Llama 2 and Mistral, whose own files need a login to download."""

import importlib
import json
from typing import Any

# Imported by name, so that the type checker does not need it.
tokenizers = importlib.import_module("tokenizers")

Json = dict[str, Any]


def metaspace(prepend_scheme: str, *, split: bool = False) -> Json:
    """The fields that the newer form of the file has in place of the normalizers."""
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": split}
    return {"normalizer": None, "pre_tokenizer": step}


def train(texts: list[str]) -> Json:
    """In the older form. The rarer characters of the texts get no token of their own."""
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    made = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    made.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    made.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = ["<unk>", "<s>", "</s>"]
    # The trainer's own limit on the alphabet breaks ties at random.
    common = [letter for letter in set("".join(texts)) if letter < "\u0100" or ord(letter) % 2]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=special + [f"<0x{byte:02X}>" for byte in range(256)],
        max_token_length=8,
        show_progress=False,
    )
    made.train_from_iterator(("".join(filter(common.__contains__, text)) for text in texts), trainer)
    definition: Json = json.loads(made.to_str())
    del definition["added_tokens"][len(special) :]
    return definition
