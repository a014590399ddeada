"""Adds our calls to the dumps of PyTorch's flight recorder, in versions that record only their own."""

import json
import math
import os
import pickle
import threading
from typing import Any

import torch
import torch.distributed as dist

from collectives import _c10d

# What torchfrtrace calls these.
_NAMES = {
    "all_reduce_coalesced": "allreduce_coalesced",
    "all_gather_coalesced": "ALLGATHER_coalesced",
    "reduce_scatter_coalesced": "REDUCE_SCATTER_coalesced",
}
_Tensors = list[tuple[str, list[int]]]
_Dump = dict[str, Any]


def _stacked(tensors: _Tensors) -> _Tensors:
    """torchfrtrace wants the list of a gather or a scatter as one tensor."""
    if len(tensors) < 2:
        return tensors
    return [(tensors[0][0], [sum(math.prod(sizes) for _, sizes in tensors)])]


def _entry_of(call: "_c10d.RecordedCall", group_id: int) -> _Dump:
    operation = call["title"].partition(":")[2]
    inputs, outputs = call["inputs"], call["outputs"]
    if operation in ("all_gather", "gather", "scatter", "reduce_scatter"):
        inputs, outputs = _stacked(inputs), _stacked(outputs)
    threads = {thread.ident: thread.name for thread in threading.enumerate()}
    return {
        "frames": call["frames"],
        "pg_id": group_id,
        "process_group": (call["group"], call["description"]),
        "thread_name": threads.get(call["thread"], ""),
        "thread_id": str(call["thread"]),
        "collective_seq_id": call["sequence"],
        "p2p_seq_id": 0,
        "op_id": call["sequence"],
        # torchfrtrace refuses the names of backends that it does not know.
        "profiling_name": f"gloo:{_NAMES.get(operation, operation)}",
        "time_created_ns": call["created_ns"],
        "input_sizes": [sizes for _, sizes in inputs],
        "input_dtypes": [dtype for dtype, _ in inputs],
        "output_sizes": [sizes for _, sizes in outputs],
        "output_dtypes": [dtype for dtype, _ in outputs],
        "state": "completed" if call["completed_ns"] else "scheduled",
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": call["completed_ns"],
        "retired": call["retired"],
        "timeout_ms": call["timeout_ms"],
        "is_p2p": False,
    }


def _add_our_calls(dump: _Dump, with_entries: bool, only_active: bool) -> list[_Dump]:
    """Returns the new entries."""
    configs, statuses = dump.setdefault("pg_config", {}), dump.setdefault("pg_status", {})
    first_id = max(map(int, statuses), default=-1) + 1
    added = []
    for call in _c10d.recorded_calls():
        name = call["group"]
        group_id = first_id + call["serial"]
        configs[name] = {"name": name, "desc": call["description"], "ranks": str(call["ranks"])}
        stages = [f"last_{stage}_collective" for stage in ("enqueued", "started", "completed")]
        status = statuses.setdefault(str(group_id), dict.fromkeys(stages, -1))
        status["last_enqueued_collective"] = call["sequence"]
        if call["completed_ns"]:
            status["last_completed_collective"] = call["sequence"]
        if with_entries and not (only_active and call["completed_ns"]):
            added.append(_entry_of(call, group_id))
    if added:
        dump["entries"] = sorted(dump.get("entries", []) + added, key=lambda entry: entry["time_created_ns"])
        for number, entry in enumerate(dump["entries"]):
            entry["record_id"] = number
    return added


def install() -> None:
    size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
    capacity = int(size or 2000)
    if capacity <= 0:
        return
    if hasattr(dist.distributed_c10d, "_maybe_attach_flight_recorder"):
        _c10d.leave_recording_to_pytorch()
        return
    _c10d.start_recording(capacity, bool(size))
    module = vars(torch._C._distributed_c10d)
    as_pickle, as_json = module["_dump_fr_trace"], module["_dump_fr_trace_json"]

    def dump_pickle(
        includeCollectives: bool | None = None,  # noqa: N803 - PyTorch's names
        includeStackTraces: bool | None = None,  # noqa: N803
        onlyActive: bool | None = None,  # noqa: N803
    ) -> bytes:
        dump = pickle.loads(as_pickle(includeCollectives, includeStackTraces, onlyActive))
        for entry in _add_our_calls(dump, includeCollectives is not False, bool(onlyActive)):
            if includeStackTraces is False:
                del entry["frames"]
        return pickle.dumps(dump)

    def dump_json(includeCollectives: bool | None = None, onlyActive: bool | None = None) -> bytes:  # noqa: N803
        dump = json.loads(as_json(includeCollectives, onlyActive))
        for entry in _add_our_calls(dump, includeCollectives is not False, bool(onlyActive)):
            del entry["frames"]
            entry |= {key: 0 for key, value in entry.items() if value is None}
        for status in dump["pg_status"].values():
            status |= {key: str(value) for key, value in status.items()}
        return json.dumps(dump).encode()

    module.update(_dump_fr_trace=dump_pickle, _dump_fr_trace_json=dump_json)
