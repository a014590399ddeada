"""Compares --chat with transformers' apply_chat_template. check_model.py runs it."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SYSTEM = "Answer in one short sentence."
MESSAGES = ["My name is Zoë {{ name }}.", "What is the capital of France?", "What is my name?"]
MOST_TOKENS = 24

Turn = tuple[list[int], list[int], str]


def run(program: Path, folder: Path, *flags: str, lines: str = "") -> list[Turn]:
    command = [str(program), "generate", "--model", str(folder), "--device", "cpu", "--json"]
    command += ["--max-tokens", str(MOST_TOKENS), *flags]
    result = subprocess.run(command, input=lines, capture_output=True, encoding="utf-8", check=False)
    if result.returncode != 0:
        sys.exit(f"FAILED: collectives generate on {folder}:\n{result.stderr}")
    sequences = json.loads(result.stdout)["sequences"]
    return [(each["prompt_tokens"], each["tokens"], each["text"]) for each in sequences]


def answer(model: Any, tokenizer: Any, messages: list[dict[str, str]]) -> Turn:
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    given = inputs["input_ids"][0].tolist()
    added = model.generate(**inputs, do_sample=False, max_new_tokens=MOST_TOKENS)[0, len(given) :].tolist()
    return given, added, tokenizer.decode(added, skip_special_tokens=True)


def agrees_in_conversation(program: Path, folder: Path, model: Any, tokenizer: Any) -> bool:
    history = [{"role": "system", "content": SYSTEM}]
    turns = []
    for message in MESSAGES:
        history.append({"role": "user", "content": message})
        turns.append(answer(model, tokenizer, history))
        history.append({"role": "assistant", "content": turns[-1][2]})
    return turns == run(program, folder, "--system", SYSTEM, "--stages", "2", lines="\n".join(MESSAGES))


def check_chat(program: Path, folder: Path, model: Any, tokenizer: Any) -> Iterator[tuple[bool, str]]:
    """Yields whether each check passed, and what it is."""
    file = json.loads(Path(__file__).with_name("jinja_cases.json").read_text(encoding="utf-8"))
    wrong = [
        source
        for source, text in file["cases"]
        if text
        != tokenizer.apply_chat_template(
            file["messages"],
            chat_template=source,
            add_generation_prompt=True,
            tokenize=False,
            bos_token="<s>",
        )
    ]
    yield not wrong, f"transformers gives the texts of jinja_cases.json, except for {wrong}"

    wanted = answer(model, tokenizer, [{"role": "user", "content": MESSAGES[1]}])
    ours = run(program, folder, "--chat", "--prompt", MESSAGES[1])
    yield ours == [wanted], "SmolLM2: --chat gives transformers' tokens"
    yield agrees_in_conversation(program, folder, model, tokenizer), "SmolLM2: a conversation agrees"


def agrees_with_byte_fallback(program: Path, folder: Path, model: Any, tokenizer: Any) -> bool:
    """Gives the model a template, and has each answer start with a space, which the decoder must drop."""
    tokenizer.chat_template = (
        "{% for m in messages %}{{ ' ' + m.content + eos_token if m.role == 'assistant' "
        "else bos_token + '[' + m.role + '] ' + m.content }}{% endfor %}"
    )
    (folder / "chat_template.jinja").write_text(tokenizer.chat_template)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"bos_token": "<s>", "eos_token": "</s>"})
    )
    tokenizer.bos_token, tokenizer.eos_token = "<s>", "</s>"
    unspaced = [token for text, token in tokenizer.get_vocab().items() if not text.startswith("▁")]
    model.generation_config.begin_suppress_tokens = unspaced
    model.generation_config.save_pretrained(folder)
    return agrees_in_conversation(program, folder, model, tokenizer)
