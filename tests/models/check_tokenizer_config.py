"""Compares our tokenizer with transformers' AutoTokenizer, on random settings in the files beside it."""

import argparse
import importlib
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import byte_fallback

# Imported by name, so that the type checker needs neither.
tokenizers, transformers = map(importlib.import_module, ("tokenizers", "transformers"))

Json = dict[str, Any]

TOKENS = ["<|endoftext|>", "<a>", "<b>", "<c>", "<d>", "<e>", "<a>x", "[PAD]", "z"]
FLAGS = ["single_word", "lstrip", "rstrip", "normalized", "special"]
CLASSES = ["GPT2Tokenizer", "GPT2TokenizerFast", "LlamaTokenizerFast", "PreTrainedTokenizerFast", None]
TEXTS = ["a b,c", " a", *(f"{token}a{token}b {token} c" for token in TOKENS), "<s>a</s> b"]
TRAINED = byte_fallback.train(["a b a c a", "z"])


def some(rng: random.Random, settings: Json) -> Json:
    return {key: value for key, value in settings.items() if rng.random() < 0.4}


def flagged(rng: random.Random, content: str) -> Json:
    return {"content": content} | {flag: rng.random() < 0.3 for flag in FLAGS}


def special_tokens(rng: random.Random, *, typed: bool) -> Json:
    def token() -> Json | str | None:
        content = rng.choice(TOKENS)
        whole = flagged(rng, content) | ({"__type": "AddedToken"} if typed else {})
        return rng.choice([content, content, whole, None])

    names = ["pad_token", "image_token", "eos_token", "audio_token", "unk_token", "bos_token"]
    extra = rng.choice([rng.sample(TOKENS, 2), {"video_token": rng.choice(TOKENS)}, {}, []])
    lists = {"additional_special_tokens": rng.sample(TOKENS, 2), "extra_special_tokens": extra}
    return some(rng, {name: token() for name in names} | lists)


def definition(rng: random.Random, *, qwen: bool) -> Json:
    """A tokenizer.json that splits the texts as the classes of transformers do."""
    steps = tokenizers.pre_tokenizers
    vocabulary = {letter: index for index, letter in enumerate(sorted(steps.ByteLevel.alphabet()))}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    made.pre_tokenizer = steps.ByteLevel(add_prefix_space=rng.random() < 0.3, use_regex=not qwen)
    if qwen:
        pattern = importlib.import_module("transformers.models.qwen2.tokenization_qwen2").PRETOKENIZE_REGEX
        made.pre_tokenizer = steps.Sequence(
            [steps.Split(tokenizers.Regex(pattern), "isolated"), made.pre_tokenizer]
        )
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_tokens([tokenizers.AddedToken(**flagged(rng, content)) for content in rng.sample(TOKENS, 3)])
    if rng.random() < 0.3:
        made.enable_padding(length=40)
        made.enable_truncation(2)
    return dict(json.loads(made.to_str()))


def byte_fallback_definition(rng: random.Random) -> Json:
    form = rng.choice([{}, *map(byte_fallback.metaspace, ("first", "always", "never"))])
    made = tokenizers.Tokenizer.from_str(json.dumps(TRAINED | form))
    made.add_tokens([tokenizers.AddedToken(**flagged(rng, content)) for content in rng.sample(TOKENS, 3)])
    return dict(json.loads(made.to_str()))


def random_files(rng: random.Random) -> Json:
    if rng.random() < 0.3:
        model_type = rng.choice(["llama", "llama", "mistral"])
        tokenizer, classes = byte_fallback_definition(rng), ["LlamaTokenizer", *CLASSES[2:]]
    else:
        model_type = rng.choice(["llama", "llama", "llama", "mistral", "qwen2", "qwen3"])
        tokenizer, classes = definition(rng, qwen="qwen" in model_type), CLASSES
    if model_type == "qwen3":
        classes = ["Qwen2Tokenizer", *CLASSES[2:]]
    switches = ["add_prefix_space", "split_special_tokens", "add_bos_token", "clean_up_tokenization_spaces"]
    switches += ["legacy"]
    size = len(tokenizer["model"]["vocab"])
    ids = rng.sample(range(size, size + 8), 4)
    listed = dict(zip(rng.sample(TOKENS, 4), ids, strict=True))
    config = special_tokens(rng, typed=True) | some(rng, {name: rng.random() < 0.7 for name in switches})
    config |= some(rng, {"added_tokens_decoder": {at: flagged(rng, text) for text, at in listed.items()}})
    older = {"added_tokens.json": listed, "special_tokens_map.json": special_tokens(rng, typed=False)}
    return some(rng, older) | {
        "config.json": {"model_type": model_type},
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": config | {"tokenizer_class": rng.choice(classes)},
    }


def difference(program: Path, files: Json) -> str | None:
    vocabulary = files["tokenizer.json"]["model"]["vocab"]
    ids = [vocabulary.get("▁a", 0), vocabulary["z"], 1, 2, *range(len(vocabulary), len(vocabulary) + 14)]
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            (Path(folder) / name).write_text(json.dumps(content))
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        # `tokenizers` neither skips a token that Prepend has respelled, nor forgets that spelling when the
        # token is added again with other flags. We do both.
        spelled = theirs.backend_tokenizer.id_to_token
        ids = [at for at in ids if at not in theirs.added_tokens_decoder or spelled(at)[0] != "▁"]
        lines = [*(f"text {text.encode().hex()}" for text in TEXTS), f"ids {' '.join(map(str, ids))}"]
        result = subprocess.run(
            [program, folder], input="\n".join(lines).encode(), capture_output=True, check=False
        )
    if result.returncode != 0:
        return result.stderr.decode()
    *encoded, decoded = map(json.loads, result.stdout.splitlines())
    for text, (ours, _) in zip(TEXTS, encoded, strict=True):
        if ours != theirs(text).input_ids:
            return f"for {text!a}, ours: {ours}, theirs: {theirs(text).input_ids}"
    wanted = [theirs.decode(ids, skip_special_tokens=skip) for skip in (False, True)]
    return None if decoded[::2] == wanted else f"decoded, ours: {decoded[::2]!a}, theirs: {wanted!a}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="tokenize_lines")
    parser.add_argument("--folders", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()

    rng = random.Random(arguments.seed)
    folders = [random_files(rng) for _ in range(arguments.folders)]
    found = [(files, text) for files in folders if (text := difference(arguments.program, files))]
    print(f"tokenizer settings: {len(found)} differences in {len(folders)} folders")
    for files, text in found[:3]:
        del files["tokenizer.json"]["model"]
        print(f"  {text}\n    with {json.dumps(files)}")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
