"""The profiler, the flight recorder and sequence numbers."""

import json
import pickle
import subprocess
import sys
import unittest
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from torch_jobs import join, meet, on_ranks, run_ranks

RECORDER: Any = torch._C._distributed_c10d
# Later versions keep a recorder for each backend.
OURS = {"backend": "collectives"} if hasattr(RECORDER, "_reset_fr_trace") else {}


class Profiling(unittest.TestCase):
    @on_ranks(2)
    def test_each_call_has_one_event_with_shapes(self, rank: int) -> None:
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(torch.ones(2, 3))
            dist.all_reduce(torch.ones(4), async_op=True).wait()
            dist.all_gather_single(torch.ones(10), torch.ones(5))
            [dist.send, dist.recv][rank](torch.ones(6), 1 - rank)
        events = [
            (one.name, one.input_shapes) for one in profile.events() if one.name.startswith("collectives:")
        ]
        expected = [
            ("all_reduce", [2, 3]),
            ("all_reduce", [4]),
            ("all_gather", [5]),
            (["send", "recv"][rank], [6]),
        ]
        self.assertEqual(events, [(f"collectives:{name}", [shape]) for name, shape in expected])


class Numbering(unittest.TestCase):
    @on_ranks(2)
    def test_each_group_counts_its_collectives(self, rank: int) -> None:
        default: Any = dist.group.WORLD
        other = dist.new_group()
        dist.barrier()
        dist.all_reduce(torch.ones(1), async_op=True).wait()
        dist.barrier(other)
        self.assertEqual([group._get_sequence_number_for_group() for group in (default, other)], [2, 1])

    @on_ranks(2)
    def test_a_works_result_tells_how_it_ended(self, rank: int) -> None:
        results = RECORDER.WorkResult
        self.assertEqual(results(dist.barrier(async_op=True).get_future_result().wait()), results.SUCCESS)
        group = dist.new_group()
        group.set_timeout(timedelta(seconds=0.1))
        works = [(dist.all_reduce(torch.ones(1 + rank), async_op=True), results.COMM_ERROR)]
        works += [(dist.barrier(group, async_op=True), results.TIMEOUT)] if rank == 0 else []
        for work, expected in works:
            self.assertEqual(results(work.get_future_result().wait()), expected)
            self.assertRaises(dist.DistBackendError, work.wait)
        meet("ended")


class FlightRecorder(unittest.TestCase):
    @on_ranks(2)
    def test_a_dump_shows_what_has_finished_and_what_hangs(self, rank: int) -> None:
        group = dist.new_group(group_desc="mine")
        dist.all_reduce(torch.ones(2, 3), group=group, async_op=True).wait()
        if rank == 1:
            meet("dumped")
        hanging = dist.broadcast(torch.ones(4, dtype=torch.int64), 1, group, async_op=True)
        if rank == 0:
            dump = pickle.loads(RECORDER._dump_fr_trace(**OURS))
            as_json = json.loads(RECORDER._dump_fr_trace_json(**OURS))
            active = pickle.loads(RECORDER._dump_fr_trace(onlyActive=True, **OURS))
            meet("dumped")
            fields = ("collective_seq_id", "input_sizes", "input_dtypes", "state", "retired")
            expected = [(1, [[2, 3]], ["Float"], "completed", True), (2, [[4]], ["Long"], "scheduled", False)]
            for entries in (dump["entries"], as_json["entries"]):
                self.assertEqual([tuple(entry[name] for name in fields) for entry in entries], expected)
                self.assertEqual(tuple(entries[0]["process_group"]), (group.group_name, "mine"))
            self.assertEqual(dump["pg_config"][group.group_name]["ranks"], "[0, 1]")
            self.assertEqual(
                [entry["profiling_name"].split(":")[1] for entry in active["entries"]], ["broadcast"]
            )
        hanging.wait()

    @on_ranks(1)
    def test_it_keeps_the_last_2000_calls(self, rank: int) -> None:
        for _ in range(4321):
            dist.barrier()
        entries = pickle.loads(RECORDER._dump_fr_trace(**OURS))["entries"]
        self.assertEqual([entry["collective_seq_id"] for entry in entries], list(range(2322, 4322)))
        self.assertEqual({(entry["state"], entry["retired"]) for entry in entries}, {("completed", True)})

    def test_torchfrtrace_finds_the_rank_that_is_missing(self) -> None:
        def body(rank: int, folder: Path) -> None:
            join(rank, 3, folder)
            one, three = torch.ones(1), torch.ones(3)
            dist.all_reduce(one)
            dist.all_gather(list(three.split(1)), one)
            dist.all_gather_single(three, one)
            dist.reduce_scatter_single(one, three)
            dist.barrier()
            work = dist.all_reduce(three, async_op=True) if rank != 1 else None
            (folder / "dumps").mkdir(exist_ok=True)
            (folder / "dumps" / f"rank_{rank}").write_bytes(RECORDER._dump_fr_trace(**OURS))
            meet("dumped")
            (work or dist.all_reduce(three, async_op=True)).wait()
            if rank == 0:
                command = [
                    sys.executable,
                    "-m",
                    "torch.distributed.flight_recorder.fr_trace",
                    f"{folder}/dumps",
                ]
                report = subprocess.run(command, capture_output=True, text=True, check=True)
                text = report.stdout + report.stderr
                self.assertRegex(
                    text, r"(?s)Not all ranks joining collective, sequence number: 6.*missing ranks: \{1\}"
                )
                self.assertNotIn("MISMATCH", text)

        run_ranks(3, body)


if __name__ == "__main__":
    unittest.main()
