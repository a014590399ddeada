"""bench/compare's arithmetic, and its jobs that need no MPI. COLLECTIVES_BUILD names the build folder."""

import os
import unittest
from pathlib import Path

from comparison import cli, machine, results
from comparison.runner import Runner, Samples
from comparison.suites import (
    MIB,
    MPICH,
    OPEN_MPI,
    SHM,
    Case,
    Contender,
    Layout,
    Probe,
    Scale,
    Table,
    limit,
    make_suites,
    versus,
)
from comparison.tools import ComparisonError


class Arithmetic(unittest.TestCase):
    def test_each_ratio_is_against_the_faster_baseline_at_that_size(self) -> None:
        micros = {SHM: {8: 1, 16: 2}, OPEN_MPI: {8: 8, 16: 5}, MPICH: {8: 9, 16: 1}}

        def samples(contender: Contender, case: Case) -> Samples:
            seconds = micros[contender][case.size] / 1e6
            return Samples([seconds, 50 * seconds, seconds], single_calls=[seconds])

        table = results.timing_table(
            versus("t", Case(), [SHM, OPEN_MPI, MPICH], (8, 16), Layout(2)), samples, {}
        )
        self.assertAlmostEqual(table["geometric_mean"], 2)
        self.assertAlmostEqual(table["lowest_ratio"], 0.5)
        self.assertEqual(table["lowest_ratio_size"], 16)
        self.assertIn(
            "| 16 B | 2.00 (2.00) | 5.00 (5.00) | 1.00 (1.00) | 0.50 |", results.table_markdown(table)
        )

    def test_batches_are_compared_at_one_distance_between_the_cores(self) -> None:
        near, far = 1.0, 6.0
        levels = results.find_levels([near] * 10 + [far] * 5)
        self.assertEqual(levels, {"near": near, "far": far})
        self.assertEqual(results.find_levels([1.0, 1.2, 1.5]), {})

        moved = [(99.0, near, far)] * 20
        ours = Samples(placed_batches=[(1.0, near, near)] * 3 + [(4.0, far, far)] * 9 + moved)
        peer = Samples(placed_batches=[(2.0, near, near)] * 9 + [(12.0, far, far)] * 3)
        self.assertEqual(results.ratios_by_level(ours, [peer], levels), {"near": 2, "far": 3})
        peer.placed_batches.pop()
        self.assertEqual(results.ratios_by_level(ours, [peer], levels), {"near": 2})

    def test_times_are_set_against_the_sum_of_the_limits_and_the_rate_of_the_link(self) -> None:
        suites = make_suites(Scale())
        encryption, link = suites["encryption"][0], suites["link"][0]
        assert isinstance(encryption, Table) and isinstance(link, Table)
        cells = {
            "encrypted": {"median_us": 15_000},
            "tcp": {"median_us": 8_000},
            "cipher": {"median_us": 2_000},
        }
        self.assertEqual(results.against_limits(encryption, 8, cells), {"over_limit": 1.5})
        # Each of 4 hosts sends 1.5 MB, which takes 12 ms.
        self.assertEqual(results.against_limits(link, 1_000_000, cells), {"link_use": 0.8})

    def test_percentile(self) -> None:
        self.assertEqual(results.percentile(range(1000, 0, -1), 99), 990)
        self.assertEqual(results.percentile([3, 9, 1], 99), 9)

    def test_sizes_end_at_the_largest(self) -> None:
        self.assertEqual(Scale(most=64).sizes(4), (8, 32, 64))
        self.assertEqual(Scale(most=64).sizes(4, least=MIB), ())


class Jobs(unittest.TestCase):
    def setUp(self) -> None:
        self.runner = Runner(Path(os.environ["COLLECTIVES_BUILD"]), {}, machine.physical_cores()[:2], 1e-4)

    def test_a_suite_times_both_contenders(self) -> None:
        (table,) = cli.run_suite("gloo", make_suites(Scale(most=32))["gloo"], self.runner, rounds=2)
        self.assertEqual([row["size"] for row in table["rows"]], [8, 32])
        for cell in table["rows"][0]["cells"].values():
            self.assertGreaterEqual(cell["batches"], 6)
            self.assertGreater(cell["median_us"], 0)

    def test_a_wrong_result_fails_the_job(self) -> None:
        # That program can only allreduce, so as an all-to-all its result is wrong.
        with self.assertRaisesRegex(ComparisonError, "failed"):
            self.runner.time(Contender("gloo", "gloo"), Layout(2), [Case("all_to_all", size=64)])

    def test_every_limit_moves_the_right_bytes(self) -> None:
        for name, collective in (("read", "sendrecv"), ("socket", "sendrecv"), ("cipher", "copy")):
            with self.subTest(name):
                column = limit(name, name, Case(collective, size=600_000, rewrite=True))
                (line,) = self.runner.time(column.contender, Layout(2), [column.case])
                self.assertGreater(min(line["batch_means"]), 0)

    def test_every_probe_reports(self) -> None:
        for arguments in (("memory", "4096"), ("overlap", "4096"), ("startup",), ("split",)):
            with self.subTest(arguments[0]):
                self.assertGreater(next(iter(self.runner.probe(Probe("", arguments, Layout(2))).values())), 0)


if __name__ == "__main__":
    unittest.main()
