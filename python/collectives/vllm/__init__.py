"""A plugin with which vLLM's CPU workers communicate over this library.

Every vLLM beside this package calls these entry points. Unless switched on, they import and change nothing.
"""

import os

SWITCH = "COLLECTIVES_VLLM"


def _is_on() -> bool:
    return os.environ.get(SWITCH, "") not in ("", "0")


def platform_class() -> str | None:
    """vLLM hides what this raises, so a bad value is left for the platform to refuse."""
    return "collectives.vllm.platform.Platform" if _is_on() else None


def prepare_process() -> None:
    """Runs in the server, the engine and each worker."""
    if not _is_on():
        return
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
    from vllm.platforms import current_platform
    from vllm.v1.engine.exceptions import EngineDeadError

    from collectives.vllm import causes, queues

    if current_platform.dist_backend != "collectives":
        raise RuntimeError(
            f"{SWITCH} is set, but vLLM has not taken the plugin's platform. "
            "Unset VLLM_TARGET_DEVICE, with which it skips all such plugins."
        )
    causes.add_to(EngineDeadError)
    queues.make_cancellable(MessageQueue)
