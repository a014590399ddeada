"""What is compared: each suite is a list of tables."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30


@dataclass(frozen=True)
class Case:
    """One repeated call. bench/contenders/loop.h reads its text."""

    collective: str = "all_reduce"
    type: str = "float32"
    size: int = 0
    in_place: bool = False
    rewrite: bool = False

    def __str__(self) -> str:
        return f"{self.collective},{self.type},{self.size},{self.in_place:d},{self.rewrite:d}"


@dataclass(frozen=True)
class Contender:
    label: str
    program: str
    variables: tuple[str, ...] = ()
    """Its environment, as NAME=VALUE."""


@dataclass(frozen=True)
class Layout:
    """Where a job's ranks run."""

    ranks: int
    hosts: int = 1
    gigabits: int | None = None
    """The rate of each host's link, each way."""
    busy: bool = False
    """Whether another process spins on each core."""

    def __str__(self) -> str:
        text = f"{self.ranks} ranks" if self.hosts == 1 else f"{self.hosts} hosts"
        text += f" of {self.ranks // self.hosts} ranks" if 1 < self.hosts < self.ranks else ""
        text += f" at {self.gigabits} Gbit/s" if self.gigabits else ""
        return text + (", busy cores" if self.busy else "")


@dataclass(frozen=True)
class Column:
    label: str
    contender: Contender
    case: Case
    """Its size comes from the row."""


@dataclass(frozen=True)
class Table:
    """A row's ratio is the time of its fastest baseline over that of the subject."""

    title: str
    subject: Column
    baselines: tuple[Column, ...]
    sizes: tuple[int, ...]
    layout: Layout
    yardsticks: tuple[Column, ...] = ()
    limit: tuple[Column, ...] = ()
    """The subject cannot be expected to take less than the sum of these."""

    @property
    def columns(self) -> tuple[Column, ...]:
        return tuple(dict.fromkeys((self.subject, *self.baselines, *self.yardsticks, *self.limit)))


@dataclass(frozen=True)
class Probe:
    """One run of bench/contenders/probe.cc."""

    label: str
    arguments: tuple[str, ...]
    layout: Layout


@dataclass(frozen=True)
class ProbeTable:
    title: str
    probes: tuple[Probe, ...]


PLAIN = "COLLECTIVES_ENCRYPT=off"
SHM = Contender("shm", "ours", ("COLLECTIVES_CPU_BACKEND=shm",))
SHARED = Contender("shared buffers", "ours", (*SHM.variables, "COMPARE_SHARED=1"))
GLOO_BACKEND = Contender("gloo backend", "ours", ("COLLECTIVES_CPU_BACKEND=gloo",))
AUTOMATIC = Contender("auto", "ours")
TCP = Contender("tcp", "ours", (PLAIN,))
ENCRYPTED = Contender("encrypted", "ours")
OPEN_MPI = Contender("Open MPI", "openmpi")
MPICH = Contender("MPICH", "mpich")
INTEL_MPI = Contender("Intel MPI", "intelmpi")
MPIS = (OPEN_MPI, MPICH, INTEL_MPI)
GLOO = Contender("gloo::allreduce", "gloo")
MEMCPY = Column("memcpy", SHM, Case("copy"))


def limit(label: str, name: str, case: Case) -> Column:
    """One of bench/contenders/limits.cc."""
    return Column(label, Contender(label, "limits", (f"COMPARE_LIMIT={name}", PLAIN)), case)


@dataclass(frozen=True)
class Scale:
    """What the command line changes in every suite."""

    ranks: int = 2
    least: int = 8
    most: int = 64 * MIB
    factor: int | None = None

    def sizes(self, factor: int = 4, least: int = 0) -> tuple[int, ...]:
        """Ends at the largest size, even where the factor steps over it."""
        sizes = []
        size = max(least, self.least)
        while size < self.most:
            sizes.append(size)
            size *= self.factor or factor
        return (*sizes, self.most) if self.most >= least else ()


def format_size(size: int) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit and size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"


def versus(
    title: str, case: Case, contenders: list[Contender], sizes: tuple[int, ...], layout: Layout
) -> Table:
    subject, *baselines = (Column(contender.label, contender, case) for contender in contenders)
    return Table(f"{title}, {layout}", subject, tuple(baselines), sizes, layout)


def also_rewritten(*tables: Table) -> list[Table]:
    """Each table, and then the same with every input written again before each call."""

    def rewrite(*columns: Column) -> tuple[Column, ...]:
        return tuple(replace(column, case=replace(column.case, rewrite=True)) for column in columns)

    def twin(table: Table) -> Table:
        return replace(
            table,
            title=f"{table.title}, rewritten",
            subject=rewrite(table.subject)[0],
            baselines=rewrite(*table.baselines),
            yardsticks=rewrite(*table.yardsticks),
            limit=rewrite(*table.limit),
        )

    return [each for table in tables for each in (table, twin(table))]


Suites = dict[str, Sequence[Table | ProbeTable]]


def suites_on_one_host(scale: Scale) -> Suites:
    host = Layout(scale.ranks)
    mpis = [SHM, *MPIS]
    read = limit("the other core's bytes", "read", Case("sendrecv", rewrite=True))

    def allreduce(title: str, in_place: bool) -> Table:
        table = versus(title, Case(in_place=in_place), mpis, scale.sizes(2), host)
        return replace(table, yardsticks=(MEMCPY,), limit=(read,) if host.ranks == 2 and not in_place else ())

    def half(name: str) -> Table:
        return Table(
            f"allreduce of {name}, {host}",
            Column(name, SHM, Case(type=name)),
            (Column("float32", SHM, Case()),),
            scale.sizes(2, least=256 * KIB),
            host,
        )

    def shared(name: str, in_place: bool) -> Table:
        return Table(
            f"allreduce on shared buffers, {name}, against memcpy, {host}",
            Column(SHARED.label, SHARED, Case(in_place=in_place)),
            (MEMCPY,),
            scale.sizes(least=MIB),
            host,
            yardsticks=(Column("ordinary buffers", SHM, Case(in_place=in_place)),),
        )

    one_element_each = 4 * host.ranks
    return {
        "allreduce": also_rewritten(allreduce("allreduce", False), allreduce("allreduce in place", True)),
        "collectives": [
            *also_rewritten(
                *(
                    versus(name, Case(name), mpis, scale.sizes(least=one_element_each), host)
                    for name in ("all_gather", "reduce_scatter", "all_to_all")
                ),
                versus("broadcast", Case("broadcast"), mpis, scale.sizes(), host),
                versus("round trip", Case("round_trip"), mpis, scale.sizes(), Layout(2)),
            ),
            versus("barrier", Case("barrier"), mpis, (0,), host),
        ],
        "half": also_rewritten(half("bfloat16"), half("float16")),
        "shared": [shared("out of place", in_place=False), shared("in place", in_place=True)],
        "crowded": [
            versus(f"allreduce on {host.ranks} cores", Case(), [SHM, OPEN_MPI], scale.sizes(), Layout(ranks))
            for ranks in (2 * host.ranks, 4 * host.ranks)
        ],
        "gloo": [versus("allreduce over TCP", Case(), [GLOO_BACKEND, GLOO], scale.sizes(), host)],
    }


def suites_between_hosts(scale: Scale) -> Suites:
    def beside_open_mpi(layout: Layout, sizes: tuple[int, ...]) -> Table:
        return versus("allreduce", Case(), [TCP, OPEN_MPI], sizes, layout)

    def encrypted(layout: Layout, sizes: tuple[int, ...]) -> Table:
        return versus("encrypted allreduce", Case(), [ENCRYPTED, TCP], sizes, layout)

    pair = Layout(2, hosts=2)
    socket = limit("bare socket", "socket", Case("sendrecv"))
    cipher = limit("cipher", "cipher", Case("copy"))
    unshaped = encrypted(pair, scale.sizes())
    few_sizes = scale.sizes(8)
    return {
        "tcp": also_rewritten(
            replace(beside_open_mpi(pair, scale.sizes()), limit=(socket,)),
            beside_open_mpi(Layout(4, hosts=4), scale.sizes()),
        ),
        "busy": also_rewritten(
            versus("allreduce", Case(), [SHM, *MPIS], few_sizes, Layout(scale.ranks, busy=True)),
            beside_open_mpi(replace(pair, busy=True), few_sizes),
        ),
        "encryption": [
            replace(unshaped, limit=(*unshaped.baselines, cipher)),
            encrypted(replace(pair, gigabits=5), scale.sizes(least=MIB)),
        ],
        "link": [
            versus("allreduce", Case(), [ENCRYPTED, OPEN_MPI], (scale.most,), Layout(4, hosts=4, gigabits=1))
        ],
        "hosts": [versus("allreduce", Case(), [AUTOMATIC, GLOO], scale.sizes(), Layout(4, hosts=2))],
    }


def probe_suites(scale: Scale) -> Suites:
    def by_size(title: str, name: str, sizes: list[int], layout: Layout) -> ProbeTable:
        probes = tuple(Probe(format_size(size), (name, str(size)), layout) for size in sizes)
        return ProbeTable(f"{title}, {layout}", probes)

    host = Layout(scale.ranks)
    return {
        "memory": [by_size("memory of one allreduce", "memory", [64 * MIB, GIB], host)],
        "startup": [
            ProbeTable(
                f"init() and a first allreduce on {host.ranks} cores",
                tuple(Probe(f"{count} ranks", ("startup",), Layout(count)) for count in (4, 64)),
            )
        ],
        "overlap": [
            by_size("async allreduce", "overlap", [8, MIB, 16 * MIB], host),
            by_size("async allreduce", "overlap", [MIB, 8 * MIB], Layout(2, hosts=2, gigabits=1)),
        ],
        "split": [
            ProbeTable(
                f"split_group into halves on {host.ranks} cores", (Probe("4 ranks", ("split",), Layout(4)),)
            )
        ],
    }


def make_suites(scale: Scale) -> Suites:
    return suites_on_one_host(scale) | suites_between_hosts(scale) | probe_suites(scale)
