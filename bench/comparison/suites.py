"""What is compared: each suite is a list of tables."""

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
    backend: str = "auto"
    shared_buffers: bool = False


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
    ranks: int
    hosts: int = 1
    yardsticks: tuple[Column, ...] = ()

    @property
    def columns(self) -> tuple[Column, ...]:
        return (self.subject, *self.baselines, *self.yardsticks)


@dataclass(frozen=True)
class Probe:
    """One run of bench/contenders/probe.cc."""

    label: str
    arguments: tuple[str, ...]
    ranks: int


@dataclass(frozen=True)
class ProbeTable:
    title: str
    probes: tuple[Probe, ...]


SHM = Contender("shm", "ours", "shm")
SHARED = Contender("shared buffers", "ours", "shm", shared_buffers=True)
GLOO_BACKEND = Contender("gloo backend", "ours", "gloo")
AUTOMATIC = Contender("auto", "ours", "auto")
OPEN_MPI = Contender("Open MPI", "openmpi")
MPICH = Contender("MPICH", "mpich")
GLOO = Contender("gloo::allreduce", "gloo")
MEMCPY = Column("memcpy", SHM, Case("copy"))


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
    title: str, case: Case, contenders: list[Contender], sizes: tuple[int, ...], ranks: int, hosts: int = 1
) -> Table:
    subject, *baselines = (Column(contender.label, contender, case) for contender in contenders)
    layout = f"{ranks} ranks" if hosts == 1 else f"{hosts} hosts x {ranks // hosts} ranks"
    return Table(f"{title}, {layout}", subject, tuple(baselines), sizes, ranks, hosts)


def make_suites(scale: Scale) -> dict[str, list[Table | ProbeTable]]:
    ranks = scale.ranks
    mpis = [SHM, OPEN_MPI, MPICH]

    def allreduce(note: str, rewrite: bool, factor: int) -> list[Table | ProbeTable]:
        tables = (
            versus(
                f"allreduce, {name}{note}",
                Case(in_place=in_place, rewrite=rewrite),
                mpis,
                scale.sizes(factor),
                ranks,
            )
            for name, in_place in (("out of place", False), ("in place", True))
        )
        return [replace(table, yardsticks=() if rewrite else (MEMCPY,)) for table in tables]

    def half(name: str) -> Table:
        return Table(
            f"allreduce, {name} against float32, {ranks} ranks",
            Column(name, SHM, Case(type=name)),
            (Column("float32", SHM, Case()),),
            scale.sizes(2, least=256 * KIB),
            ranks,
        )

    def shared(name: str, in_place: bool) -> Table:
        return Table(
            f"allreduce on shared buffers, {name}, against memcpy, {ranks} ranks",
            Column(SHARED.label, SHARED, Case(in_place=in_place)),
            (MEMCPY,),
            scale.sizes(least=MIB),
            ranks,
            yardsticks=(Column("ordinary buffers", SHM, Case(in_place=in_place)),),
        )

    def probes(title: str, name: str, sizes: list[int]) -> ProbeTable:
        return ProbeTable(
            f"{title}, {ranks} ranks",
            tuple(Probe(format_size(size), (name, str(size)), ranks) for size in sizes),
        )

    one_element_each = 4 * ranks
    return {
        "allreduce": allreduce("", rewrite=False, factor=2),
        "rewrite": allreduce(", input rewritten", rewrite=True, factor=4),
        "half": [half("bfloat16"), half("float16")],
        "shared": [shared("out of place", in_place=False), shared("in place", in_place=True)],
        "collectives": [
            *(
                versus(name, Case(name), mpis, scale.sizes(least=one_element_each), ranks)
                for name in ("all_gather", "reduce_scatter", "all_to_all")
            ),
            versus("broadcast", Case("broadcast"), mpis, scale.sizes(), ranks),
            versus("barrier", Case("barrier"), mpis, (0,), ranks),
            versus("send/receive round trip", Case("round_trip"), mpis, scale.sizes(), 2),
        ],
        "crowded": [
            versus(f"allreduce on {ranks} cores", Case(), [SHM, OPEN_MPI], scale.sizes(), ranks * per_core)
            for per_core in (2, 4)
        ],
        "gloo": [versus("allreduce over TCP", Case(), [GLOO_BACKEND, GLOO], scale.sizes(), ranks)],
        "hosts": [versus("allreduce", Case(), [AUTOMATIC, GLOO], scale.sizes(), 4, hosts=2)],
        "memory": [probes("memory of one allreduce", "memory", [64 * MIB, GIB])],
        "startup": [
            ProbeTable(
                f"init() and a first allreduce on {ranks} cores",
                tuple(Probe(f"{count} ranks", ("startup",), count) for count in (4, 64)),
            )
        ],
        "overlap": [probes("async allreduce", "overlap", [8, MIB, 16 * MIB])],
        "split": [
            ProbeTable(f"split_group into halves on {ranks} cores", (Probe("4 ranks", ("split",), 4),))
        ],
    }
