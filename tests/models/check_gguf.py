"""Compares GGUF files from llama.cpp's converter with their originals, for `check-model --gguf`."""

import importlib
import json
import random
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import check_tokenizer

sys.path.append(str(Path(__file__).parents[1] / "generate"))
# Imported by name, so that the type checker needs none of them.
check_model, hub, numpy, sentencepiece, torch, transformers = map(
    importlib.import_module,
    ("check_model", "huggingface_hub", "numpy", "sentencepiece", "torch", "transformers"),
)
PROMPTS: list[str] = check_model.PROMPTS


class GgufChecker:
    def __init__(self, build: Path, llama_cpp: Path, scratch: Path) -> None:
        self.checker = check_model.Checker(build, scratch)
        self.tokenize_lines = build / "tests/bin/tokenize_lines"
        self.llama_cpp = llama_cpp
        self.scratch = scratch

    def convert(self, folder: Path, kind: str, *flags: str) -> Path:
        """Returns a folder that holds only the GGUF model. The converter runs here, to share the imports."""
        target = Path(tempfile.mkdtemp(dir=self.scratch))
        script = str(self.llama_cpp / "convert_hf_to_gguf.py")
        arguments = [script, str(folder), "--outtype", kind, "--outfile", str(target / "model.gguf"), *flags]
        with mock.patch.object(sys, "argv", arguments), mock.patch("logging.basicConfig"):
            runpy.run_path(script, run_name="__main__")
        return target

    def encode(self, model: Path, texts: list[str]) -> list[list[int]]:
        """Without a token for the beginning."""
        lines = "\n".join(f"text {text.encode().hex()}" for text in texts)
        output = subprocess.check_output([self.tokenize_lines, model], input=lines.encode())
        return [json.loads(line)[1] for line in output.splitlines()]

    def compare_tokens(self, name: str, model: Path, texts: list[str], expected: list[list[int]]) -> None:
        pairs = zip(texts, self.encode(model, texts), expected, strict=True)
        differing = [text for text, ours, theirs in pairs if ours != theirs]
        example = f", such as {differing[0]!a:.200}" if differing else ""
        self.checker.report(not differing, f"{name}: {len(differing)} of {len(texts)} texts differ{example}")

    def compare(
        self, name: str, original: Path, converted: Path, prompts: list[str], most_error: float
    ) -> None:
        theirs, logits = self.checker.sequences(original, prompts, 16, stages=1)
        their_logits = numpy.load(logits)
        ours, logits = self.checker.sequences(converted, prompts, 16, stages=2)
        error = abs(numpy.load(logits) - their_logits).max() / abs(their_logits).max()
        tokens = "the same tokens" if ours == theirs else "other tokens"
        self.checker.report(
            ours == theirs and error <= most_error, f"{name}: {tokens}, and logits that differ by {error:.1e}"
        )


def random_texts(added: list[str]) -> list[str]:
    rng = random.Random(1)
    return check_tokenizer.SAMPLES + [check_tokenizer.random_text(rng, added) for _ in range(1000)]


def check_published_vocabularies(gguf: GgufChecker) -> None:
    """llama.cpp keeps the real ones, with what their own tokenizers make of some texts."""
    for name in ("llama-spm", "llama-bpe", "qwen2", "gpt-2"):
        model = gguf.llama_cpp / f"models/ggml-vocab-{name}.gguf"
        texts = Path(f"{model}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
        expected = [list(map(int, line.split())) for line in Path(f"{model}.out").read_text().splitlines()]
        gguf.compare_tokens(f"the {name} vocabulary", model, texts, expected)


def check_real_model(gguf: GgufChecker, real: Path) -> None:
    converted = gguf.convert(real, "bf16", "--split-max-tensors", "100")
    texts = random_texts(["<|im_start|>", "<|endoftext|>"])
    gguf.compare_tokens("SmolLM2", min(converted.iterdir()), texts, gguf.encode(real, texts))
    gguf.compare("SmolLM2 in parts", real, converted, PROMPTS, 0)
    ours, theirs = (
        json.loads(gguf.checker.generate(model, ["Say hello."], "--chat", "--json"))["sequences"]
        for model in (converted, real)
    )
    gguf.checker.report(ours == theirs, f"SmolLM2: both answer {ours[0]['text']!r}")


def check_random_models(gguf: GgufChecker, real: Path) -> None:
    vocabulary = json.loads((real / "config.json").read_text())["vocab_size"]
    sizes = check_model.random_sizes(vocabulary)
    linear = {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.0}
    yarn = check_model.YARN | {"attention_factor": 0.8, "beta_fast": 4.0, "beta_slow": 0.1, "truncate": False}
    models = check_model.random_models(vocabulary) | {
        "linear scaling": (transformers.LlamaConfig(**sizes, rope_parameters=linear), torch.float16),
        "YaRN's options": (transformers.LlamaConfig(**sizes, rope_parameters=yarn), torch.float16),
    }
    for name, (config, dtype) in models.items():
        folder = gguf.scratch / name
        check_model.save_random(config, dtype, folder)
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(real / file, folder)
        kind = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}[dtype]
        # The converter knows a tokenizer by a sample's tokens, and transformers changes those for Qwen2.
        with mock.patch("conversion.base.TextModel.get_vocab_base_pre", return_value="smollm"):
            converted = gguf.convert(folder, kind)
        gguf.compare(name, folder, converted, [PROMPTS[0], "Once upon a time, " * 30], 1e-4)


def check_sentencepiece(gguf: GgufChecker) -> None:
    folder = gguf.scratch / "Mistral"
    check_model.save_random(
        transformers.MistralConfig(**check_model.random_sizes(700)), torch.float16, folder
    )
    options: dict[str, Any] = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROMPTS + check_tokenizer.SAMPLES[1:-2]),
        model_prefix=str(folder / "tokenizer"),
        vocab_size=700,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
        **options,
    )
    theirs = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    texts = random_texts(["     "])
    gguf.compare_tokens(
        "SentencePiece", gguf.convert(folder, "f16") / "model.gguf", texts, theirs.encode(texts)
    )


def main() -> int:
    build, llama_cpp = map(Path, sys.argv[1:])
    sys.path.append(str(llama_cpp))
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="check-gguf-") as scratch:
        gguf = GgufChecker(build, llama_cpp, Path(scratch))
        check_published_vocabularies(gguf)
        check_sentencepiece(gguf)
        gguf.checker.generate(check_model.MODEL, ["Hi"], "--max-tokens", "1")
        real = Path(hub.hf_hub_download(check_model.MODEL, "config.json", local_files_only=True)).parent
        check_real_model(gguf, real)
        check_random_models(gguf, real)
        return int(gguf.checker.failed)


if __name__ == "__main__":
    sys.exit(main())
