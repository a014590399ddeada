"""Compares our tokenizer with the `tokenizers` package, on a model's own file and on variants of it."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import byte_fallback
from tokenizers import Tokenizer  # type: ignore[import-not-found, import-untyped, unused-ignore]

Json = dict[str, Any]

SAMPLES = [
    "",
    "Hello, world! It's what they'd've said: I'LL DO IT, WE'RE DONE.",
    "Crème brûlée, naïve façade, Ångström, Straße, e\u0301 and \u00e9, q\u0323\u0307 and q\u0307\u0323",
    "日本語のテキスト、中文文本。한국어 \u1112\u1161\u11ab\u1100\u1173\u11af \uac00\u11a7",
    "Привет, мир. مرحبا بالعالم שלום नमस्ते दुनिया สวัสดี",
    "😀 👩\u200d👩\u200d👧 🇯🇵 👍🏽 ❤\ufe0f",
    "1 22 333 4444 3.14159 1,000,000 ½ ² ٣٤٥ \u2167 \uff11\uff12",
    "a  b   c \t d\n\n\ne \r\n \u00a0f\u2003\u3000g\u180e\u180e h\u0085 \x1c\x1f i   ",
    "def f(x):\n    if x >= 1:\n\t\treturn {'k': [x**2]}  # done\n\n#include <map>\n",
    "<|im_start|>user\nhi<|im_end|>\n<|im_start|><|im_start <|endoftext|>|>",
    "\x00\x01\x04\x7f\ufeff\ufffd\U00040000\U0010ffff '\u017f \u212a \u212b \u0958",
    " " * 5000 + "a" * 5000 + "7" * 500 + "é" * 500 + "\n " * 500,
]
# Blocks whose characters are in Unicode 9, the oldest version in either side's tables.
RANGES = [
    (0x00, 0x7F),
    (0x80, 0x24F),
    (0x300, 0x4FF),
    (0x621, 0x6FF),
    (0x900, 0x97F),
    (0x1100, 0x11FF),
    (0x1E00, 0x20BE),
    (0x2100, 0x218B),
    (0x3000, 0x30FF),
    (0x4E00, 0x9FA5),
    (0xAC00, 0xD7A3),
    (0xF900, 0xFB4F),
    (0x1F300, 0x1F64F),
]
FRAGMENTS = [
    " ",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "'s",
    "'LL",
    "the",
    " of",
    "_",
    "0",
    "2024",
    "\u0301",
    "\u00a0",
    "▁",
    "<0x41>",
]
FLAGGED = {
    "<left>": ["lstrip"],
    "<right>": ["rstrip", "special"],
    "<both>": ["lstrip", "rstrip", "normalized"],
    "zzword": ["single_word"],
    "zzw": [],
    "zzé!": ["normalized"],
    "two words é": [],
    "zz\u212b": ["normalized"],
}
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def byte_level(*, prefix: bool = False, regex: bool = False) -> Json:
    return {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": True, "use_regex": regex}


def before_byte_level(step: Json, **options: bool) -> Json:
    return {"type": "Sequence", "pretokenizers": [step, byte_level(**options)]}


def split_by(pattern: str) -> Json:
    return before_byte_level(
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    )


def with_added(base: Json, tokens: dict[str, list[str]]) -> list[Json]:
    added: list[Json] = list(base["added_tokens"])
    next_id = max([len(base["model"]["vocab"]), *(token["id"] + 1 for token in added)])
    for offset, (content, flags) in enumerate(tokens.items()):
        names = ["single_word", "lstrip", "rstrip", "normalized", "special"]
        added.append({"id": next_id + offset, "content": content} | {name: name in flags for name in names})
    return added


def variants(base: Json) -> Iterator[tuple[str, Json]]:
    yield "as published", base

    model = base["model"]
    added = with_added(base, {"<|first|>": ["special"], "<|last|>": ["special"]})
    first, last = ({"SpecialToken": {"id": token["content"], "type_id": 0}} for token in added[-2:])
    text_a, text_b = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    template = {
        "type": "TemplateProcessing",
        "single": [first, text_a, last],
        "pair": [text_a, text_b],
        "special_tokens": {
            token["content"]: {"id": token["content"], "ids": [token["id"]], "tokens": [token["content"]]}
            for token in added[-2:]
        },
    }
    # With merges left out, some words are reached only through ignore_merges.
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    llama3 = {
        "added_tokens": added,
        "pre_tokenizer": split_by(LLAMA3_PATTERN),
        "post_processor": {"type": "Sequence", "processors": [byte_level(), template]},
        "model": model | {"ignore_merges": True, "merges": pairs[::2] + pairs[1::4]},
    }
    yield "Llama 3 style", base | llama3

    qwen2 = {
        "added_tokens": with_added(base, {"<tool_call>": [], "</tool_call>": []}),
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": split_by(LLAMA3_PATTERN.replace("{1,3}", "")),
        "post_processor": byte_level(),
        "model": model | {"continuing_subword_prefix": "", "end_of_word_suffix": ""},
    }
    yield "Qwen2 style", base | qwen2

    other = {
        "added_tokens": with_added(base, FLAGGED),
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}]},
        "pre_tokenizer": before_byte_level(
            {"type": "Digits", "individual_digits": False}, prefix=True, regex=True
        ),
    }
    yield "every other option", base | other

    # Other engines read this differently, and it matches an empty text.
    pattern = r"\p{Han}+|[\p{L}&&[^a-f]]{1,2}+|\h+|(?m:\s.)|[[:^punct:]&&[^\x00-\x7f]]{2}|[[:punct:]]*"
    yield "Oniguruma's own syntax", base | {"pre_tokenizer": split_by(pattern)}


def byte_fallback_variants() -> Iterator[tuple[str, Json]]:
    base = byte_fallback.train(SAMPLES[:-1])
    flagged = base | {"added_tokens": with_added(base, FLAGGED | {"▁<mid>": [], "<0x4a>": []})}
    yield "Llama 2 style", flagged
    yield "Mistral style", flagged | byte_fallback.metaspace("first")
    unstripped = {"decoder": base["decoder"] | {"decoders": base["decoder"]["decoders"][:-1]}}
    yield "no prefix space", base | byte_fallback.metaspace("never", split=True) | unstripped
    oldest = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
    whole_words = base["model"] | {"ignore_merges": True, "merges": base["model"]["merges"][::2]}
    other = {"normalizer": {"type": "NFC"}, "pre_tokenizer": oldest, "model": whole_words}
    yield "the oldest Metaspace", flagged | other


def random_text(rng: random.Random, added: list[str]) -> str:
    def piece() -> str:
        sample = rng.choice(SAMPLES)
        start = rng.randrange(len(sample) + 1)
        characters = "".join(chr(rng.randint(*block)) for block in [rng.choice(RANGES)] * rng.randint(1, 4))
        return rng.choice(
            [
                sample[start : start + 12],
                characters,
                rng.choice(FRAGMENTS),
                rng.choice(FRAGMENTS),
                rng.choice(added),
            ]
        )

    return "".join(piece() for _ in range(rng.randint(1, 16)))


def differences(program: Path, definition: Json, seed: int, count: int) -> Iterator[str]:
    theirs = Tokenizer.from_str(json.dumps(definition))
    rng = random.Random(seed)
    added = [token["content"] for token in definition["added_tokens"][-10:]] + ["zze\u0301!"]
    texts = SAMPLES + [random_text(rng, added) for _ in range(count)]
    encoded = [[theirs.encode(text, add_special_tokens=add).ids for add in (True, False)] for text in texts]
    # Shuffled tokens cut characters apart. The first list has every id, and some that are none.
    lists = [list(range(theirs.get_vocab_size() + 3))]
    lists += [ids for ids, _ in encoded] + [rng.sample(ids, len(ids)) for ids, _ in encoded]
    decoded = [[theirs.decode(ids, skip_special_tokens=skip) for skip in (False, True)] for ids in lists]

    lines = [f"text {text.encode().hex()}" for text in texts]
    lines += [f"ids {' '.join(map(str, ids))}" for ids in lists]
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "tokenizer.json").write_text(json.dumps(definition))
        output = subprocess.check_output([program, folder], input="\n".join(lines).encode())
    # We give each decoded text twice: made at once, and streamed.
    expected = encoded + [[kept, kept, skipped, skipped] for kept, skipped in decoded]
    for given, ours, wanted in zip(
        [*texts, *lists], map(json.loads, output.splitlines()), expected, strict=True
    ):
        if ours != wanted:
            yield f"  for {given!a:.300}\n    ours:   {ours!a:.300}\n    theirs: {wanted!a:.300}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="tokenize_lines")
    parser.add_argument("folder", type=Path, help="holds tokenizer.json")
    parser.add_argument("--texts", type=int, default=1000, help="random texts for each variant")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()

    failed = False
    published = json.loads((arguments.folder / "tokenizer.json").read_bytes())
    for name, definition in [*variants(published), *byte_fallback_variants()]:
        found = list(differences(arguments.program, definition, arguments.seed, arguments.texts))
        print(f"tokenizer, {name}: {len(found)} differences on {len(SAMPLES) + arguments.texts} texts")
        for difference in found[:5]:
            print(difference)
        failed |= bool(found)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
