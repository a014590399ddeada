"""Compares --chat with transformers' apply_chat_template. check_model.py runs it."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SYSTEM = "Answer in one short sentence."
MESSAGES = ["My name is Zoë {{ name }}.", "What is the capital of France?", "What is my name?"]
MOST_TOKENS = 24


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

    def run(*flags: str, lines: str = "") -> Any:
        command = [str(program), "generate", "--model", str(folder), "--device", "cpu", "--json"]
        command += ["--max-tokens", str(MOST_TOKENS), *flags]
        result = subprocess.run(command, input=lines, capture_output=True, encoding="utf-8", check=True)
        return [(each["prompt_tokens"], each["tokens"]) for each in json.loads(result.stdout)["sequences"]]

    def answer(messages: list[dict[str, str]]) -> tuple[list[int], list[int]]:
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        given = inputs["input_ids"][0].tolist()
        made = model.generate(**inputs, do_sample=False, max_new_tokens=MOST_TOKENS)
        return given, made[0, len(given) :].tolist()

    wanted = answer([{"role": "user", "content": MESSAGES[1]}])
    yield run("--chat", "--prompt", MESSAGES[1]) == [wanted], "SmolLM2: --chat gives transformers' tokens"

    history = [{"role": "system", "content": SYSTEM}]
    turns = []
    for message in MESSAGES:
        history.append({"role": "user", "content": message})
        turns.append(answer(history))
        text = tokenizer.decode(turns[-1][1], skip_special_tokens=True)
        history.append({"role": "assistant", "content": text})
    ours = run("--system", SYSTEM, "--stages", "2", lines="\n".join(MESSAGES))
    yield (
        ours == turns,
        f"SmolLM2: a conversation of {len(turns)} turns on 2 stages gives transformers' tokens",
    )
