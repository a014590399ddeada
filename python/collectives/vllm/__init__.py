"""A platform plugin with which vLLM's CPU workers communicate over this library.

Every vLLM beside this package imports this file, so it imports nothing itself but `os`.
"""

import os

SWITCH = "COLLECTIVES_VLLM"


def platform_class() -> str | None:
    """The entry point. vLLM hides what it raises, so a bad value is left for the platform to refuse."""
    return None if os.environ.get(SWITCH, "") in ("", "0") else "collectives.vllm.platform.Platform"
