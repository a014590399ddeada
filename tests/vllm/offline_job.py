"""Generates with vLLM's Python interface.

Usage: offline_job.py OPTIONS_JSON PROMPTS_JSON TOKENS RESULT_FILE
"""

import json
import sys
from pathlib import Path

from vllm.entrypoints.llm import LLM
from vllm.sampling_params import SamplingParams


def main() -> None:
    options, prompts, tokens, result = sys.argv[1:]
    engine = LLM(**json.loads(options))
    greedy = SamplingParams(temperature=0, max_tokens=int(tokens), ignore_eos=True)
    # One at a time, since the rounding depends on what shares a batch.
    outputs = [engine.generate(prompt, greedy, use_tqdm=False)[0] for prompt in json.loads(prompts)]
    Path(result).write_text(json.dumps([list(output.outputs[0].token_ids) for output in outputs]))


if __name__ == "__main__":
    main()
