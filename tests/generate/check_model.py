"""Compares `collectives generate` with transformers in float32. scripts/check-model runs it."""

import filecmp
import importlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from check_chat import agrees_with_byte_fallback, check_chat

# Imported by name, so that the type checker needs none of them.
hub, numpy, torch, transformers = map(
    importlib.import_module, ("huggingface_hub", "numpy", "torch", "transformers")
)
TOKENIZER_CHECKS = Path(__file__).parents[1] / "models"
sys.path.append(str(TOKENIZER_CHECKS))
byte_fallback = importlib.import_module("byte_fallback")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_ERROR = 1e-3
QUESTION = "<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\n"
LONG_PROMPT = " ".join(f"On day {day} the ship sailed {day * 7 % 23} miles." for day in range(1, 25))
PROMPTS = [
    "The capital of France is",
    "Once",
    "def fibonacci(n):\n    if n < 2:\n",
    "Le café à côté de l'église était fermé, alors",
    "日本の首都は",
    "My favourite emoji are 😀, 🎉 and",
    "1, 1, 2, 3, 5, 8, 13, 21,",
    '{"name": "Ada",    "languages": [',
    "<|im_start|>user\nExplain how a rainbow forms.<|im_end|>\n<|im_start|>assistant\n",
    LONG_PROMPT,
]
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 64}


class Checker:
    def __init__(self, build: Path, scratch: Path) -> None:
        self.program = build / "bin/collectives"
        self.scratch = scratch
        self.failed = False

    def report(self, passed: bool, text: str) -> None:
        print(f"{'ok' if passed else 'FAILED'}: {text}", flush=True)
        self.failed |= not passed

    def generate(self, model: str | Path, prompts: list[str], *flags: str) -> str:
        command = [str(self.program), "generate", "--model", str(model), "--device", "cpu", *flags]
        result = subprocess.run(
            [*command, "--prompt", *prompts], capture_output=True, encoding="utf-8", check=False
        )
        if result.returncode != 0:
            sys.exit(f"FAILED: collectives generate on {model}:\n{result.stderr}")
        return result.stdout

    def sequences(self, model: Path, prompts: list[str], tokens: int, stages: int) -> tuple[Any, Path]:
        logits = self.scratch / f"logits-{stages}.npy"
        flags = [
            "--stages",
            str(stages),
            "--max-tokens",
            str(tokens),
            "--ignore-eos",
            "--logits",
            str(logits),
        ]
        return json.loads(self.generate(model, prompts, "--json", *flags))["sequences"], logits

    def compare(
        self,
        name: str,
        folder: Path,
        tokenizer: Any,
        prompts: list[str],
        tokens: int,
        splits: tuple[int, ...] = (2, 3, 5),
    ) -> None:
        model = load(folder)
        model.generation_config.eos_token_id = None
        sequences, logits = self.sequences(folder, prompts, tokens, stages=1)
        same = 0
        errors = []
        for prompt, ours, our_logits in zip(prompts, sequences, numpy.load(logits), strict=True):
            prompt_tokens, new_tokens, their_logits = continue_greedily(model, tokenizer, prompt, tokens)
            # After a word, the first new token keeps its space.
            word = tokenizer.convert_tokens_to_ids("a")
            text = tokenizer.decode([word, *new_tokens], skip_special_tokens=True).removeprefix("a")
            same += (ours["prompt_tokens"], ours["tokens"], ours["text"]) == (prompt_tokens, new_tokens, text)
            errors.append(abs(our_logits - their_logits).max(axis=1) / abs(their_logits).max(axis=1))
        self.report(
            same == len(prompts), f"{name}: {tokens} greedy tokens agree on {same} of {len(prompts)} prompts"
        )
        error = numpy.max(errors)
        self.report(error < MOST_ERROR, f"{name}: the logits' largest relative error is {error:.1e}")

        for stages in splits:
            split_sequences, split_logits = self.sequences(folder, prompts, tokens, stages)
            equal = split_sequences == sequences and filecmp.cmp(logits, split_logits, shallow=False)
            split_logits.unlink()
            self.report(equal, f"{name}: {stages} stages give the bits that 1 does")

    def compare_yarn(self, folder: Path, tokenizer: Any) -> None:
        """Tries each of YaRN's options, in the spelling of transformers 4."""
        config = json.loads((folder / "config.json").read_text())
        del config["rope_parameters"]
        for options in (
            {"attention_factor": 0.8, "beta_fast": 4, "beta_slow": 0.1},
            {"mscale": 2.0, "mscale_all_dim": 0.5, "beta_fast": 4, "truncate": False},
            {"mscale": 2.0, "factor": None, "beta_fast": 64, "beta_slow": 16, "finetuned": True},
        ):
            (folder / "config.json").write_text(json.dumps(config | {"rope_scaling": YARN | options}))
            self.compare(f"YaRN with {options}", folder, tokenizer, [LONG_PROMPT], 2, splits=())

    def compare_window(self, folder: Path, tokenizer: Any) -> None:
        """A sequence goes on for as long as a sliding window changes nothing."""
        config = json.loads((folder / "config.json").read_text())
        window = len(tokenizer(PROMPTS[0]).input_ids) + 5
        (folder / "config.json").write_text(json.dumps(config | {"sliding_window": window}))
        self.compare("a sliding window", folder, tokenizer, PROMPTS[:1], 6, splits=())
        (ours,) = json.loads(self.generate(folder, PROMPTS[:1], "--json", "--ignore-eos"))["sequences"]
        self.report((len(ours["tokens"]), ours["end"]) == (6, "context_length"), "the window ends the text")

    def compare_rules(self, folder: Path, tokenizer: Any) -> None:
        """Tries each setting of generation_config.json that changes the greedy tokens."""
        model = load(folder)
        given, plain, _ = continue_greedily(model, tokenizer, PROMPTS[0], 12)
        # A penalty below 1 makes a random model repeat itself.
        for settings in (
            {"repetition_penalty": 0.6},
            {"repetition_penalty": 0.2, "no_repeat_ngram_size": 2},
            {"suppress_tokens": [plain[3]]},
            {"begin_suppress_tokens": [plain[0]]},
            {"bad_words_ids": [plain[2:5], [plain[9]]], "eos_token_id": plain[9]},
            {"min_new_tokens": 3, "eos_token_id": plain[2]},
            {"min_length": len(given) + 3, "eos_token_id": plain[2]},
        ):
            (folder / "generation_config.json").write_text(json.dumps(settings))
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
            _, theirs, _ = continue_greedily(model, tokenizer, PROMPTS[0], 12)
            report = self.generate(folder, PROMPTS[:1], "--json", "--max-tokens", "12", "--stages", "2")
            ours = json.loads(report)["sequences"][0]["tokens"]
            self.report(ours == theirs != plain[: len(theirs)], f"the greedy tokens agree with {settings}")


def load(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def continue_greedily(
    model: Any, tokenizer: Any, prompt: str, tokens: int
) -> tuple[list[int], list[int], Any]:
    """The prompt's tokens, the new ones, and their logits."""
    inputs = tokenizer(prompt, return_tensors="pt")
    made = model.generate(
        **inputs, do_sample=False, max_new_tokens=tokens, output_logits=True, return_dict_in_generate=True
    )
    given = inputs["input_ids"][0].tolist()
    return given, made.sequences[0, len(given) :].tolist(), torch.cat(made.logits).numpy()


def random_sizes(vocabulary: int) -> dict[str, int]:
    return {
        "vocab_size": vocabulary,
        "hidden_size": 64,
        "intermediate_size": 104,
        "num_hidden_layers": 5,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "tie_word_embeddings": False,
    }


def random_models(vocabulary: int) -> dict[str, tuple[Any, Any]]:
    """What the real model does not exercise, with the type to store each in."""
    sizes = random_sizes(vocabulary)
    scaling = {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    }
    return {
        "random Llama 3": (
            transformers.LlamaConfig(**sizes, head_dim=32, rope_parameters=scaling),
            torch.bfloat16,
        ),
        "random Llama with biases": (
            transformers.LlamaConfig(**sizes, attention_bias=True, mlp_bias=True),
            torch.float32,
        ),
        "random Qwen2": (transformers.Qwen2Config(**sizes), torch.float16),
        "random Qwen3 with YaRN": (
            transformers.Qwen3Config(**sizes, head_dim=32, rope_parameters=YARN | {"factor": 8.0}),
            torch.bfloat16,
        ),
    }


def save_random(config: Any, dtype: Any, folder: Path) -> None:
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # transformers starts biases at zero and norms at one, which would hide mistakes in using them.
    for name, weights in model.named_parameters():
        weights.data.normal_(1 if "norm" in name else 0, 0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size="7MB")


def check_byte_fallback_families(checker: Checker, scratch: Path) -> None:
    trained = byte_fallback.train(PROMPTS)
    sizes = random_sizes(len(trained["model"]["vocab"])) | {"max_position_embeddings": 8192}
    # Both name LlamaTokenizer. transformers rebuilds the tokenizer for Llama 2, and not for Mistral.
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": True}
    for name, config in {
        "random Llama 2": transformers.LlamaConfig(**sizes | {"num_key_value_heads": 4}),
        "random Mistral": transformers.MistralConfig(**sizes, head_dim=24, sliding_window=None),
    }.items():
        folder = scratch / name
        save_random(config, torch.float16, folder)
        (folder / "tokenizer.json").write_text(json.dumps(trained))
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        prompts = [" [INST] Hi [/INST] Hello</s><s>[INST] ☃", PROMPTS[0], LONG_PROMPT]
        checker.compare(name, folder, tokenizer, prompts, 16, splits=(2,))
        copy = shutil.copytree(folder, scratch / f"{name} for chat")
        agrees = agrees_with_byte_fallback(checker.program, copy, load(copy), tokenizer)
        checker.report(agrees, f"{name}: a conversation agrees")
    checker.compare_window(folder, tokenizer)


def check_all(build: Path, scratch: Path) -> bool:
    checker = Checker(build, scratch)
    # This comes first, so that on a new machine it is our own code that downloads the model.
    streamed = checker.generate(MODEL, [QUESTION], "--stages", "2", "--max-tokens", "64")
    real = Path(hub.hf_hub_download(MODEL, "config.json", local_files_only=True)).parent
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    _, answer, _ = continue_greedily(load(real), tokenizer, QUESTION, 64)
    checker.report(
        answer[-1] == tokenizer.eos_token_id and streamed == tokenizer.decode(answer[:-1]) + "\n",
        f"SmolLM2: 2 stages stream {streamed!r} and stop at the end token",
    )
    for passed, text in check_chat(checker.program, real, load(real), tokenizer):
        checker.report(passed, text)
    checker.compare("SmolLM2", real, tokenizer, PROMPTS, 64)

    for name, (config, dtype) in random_models(len(tokenizer)).items():
        save_random(config, dtype, scratch / name)
        shutil.copy(real / "tokenizer.json", scratch / name)
        checker.compare(name, scratch / name, tokenizer, [PROMPTS[0], LONG_PROMPT], 16)
    checker.compare_rules(scratch / "random Llama 3", tokenizer)
    checker.compare_yarn(scratch / "random Qwen2", tokenizer)
    check_byte_fallback_families(checker, scratch)

    scripts, program = TOKENIZER_CHECKS, build / "tests/bin/tokenize_lines"
    result = subprocess.run([sys.executable, scripts / "check_tokenizer.py", program, real], check=False)
    checker.report(result.returncode == 0, "the tokenizer agrees with `tokenizers`")
    result = subprocess.run([sys.executable, scripts / "check_tokenizer_config.py", program], check=False)
    checker.report(result.returncode == 0, "the tokenizer's settings act as in transformers")
    return not checker.failed


def main() -> int:
    # More threads gain little on models this small, and spin against each other on a busy machine.
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="check-model-") as scratch:
        return 0 if check_all(Path(sys.argv[1]), Path(scratch)) else 1


if __name__ == "__main__":
    sys.exit(main())
