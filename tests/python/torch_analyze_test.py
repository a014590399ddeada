"""`collectives analyze` finds in real traces the memory that PyTorch itself reports. It prints the errors."""

import json
import os
import subprocess
import tempfile
import unittest
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

WIDTH, WORDS, BATCH, LENGTH, LAYERS = 64, 500, 6, 32, 3


def mlp(inplace: bool = False) -> Any:
    return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(inplace), nn.Linear(4 * WIDTH, WIDTH))


def transformer() -> Any:
    return nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, "gelu", batch_first=True, norm_first=True)


@dataclass
class Case:
    block: Callable[[], Any] = transformer
    optimizer: Callable[[Any], Any] | None = torch.optim.Adam
    tied: bool = True
    # Whether to freeze the parameter of that name.
    frozen: Callable[[str], bool] = lambda name: False
    # The value of use_reentrant, if the blocks are checkpointed.
    reentrant: bool | None = None
    set_to_none: bool = True
    micro_batches: int = 1
    autocast: bool = False
    shapes: bool = False
    steps_before: int = 1
    steps: int = 1
    # By what share activations may be too high. The backward pass's first gradient counts among them.
    excess: float = 1e-4


CASES = {
    "MLP, SGD": Case(mlp, torch.optim.SGD, tied=False),
    "in-place ReLU, momentum": Case(partial(mlp, True), partial(torch.optim.SGD, momentum=0.9), tied=False),
    "transformer, tied head, Adam": Case(),
    "with shapes": Case(shapes=True),
    "gradients kept, 2 micro-batches": Case(set_to_none=False, micro_batches=2),
    "AMSGrad": Case(mlp, partial(torch.optim.AdamW, amsgrad=True, foreach=True)),
    "RMSprop from its first step": Case(mlp, partial(torch.optim.RMSprop, centered=True), steps_before=0),
    # The first block casts its input and the others need not, but all get the largest figure.
    "autocast": Case(mlp, autocast=True, excess=0.14),
    "frozen layers": Case(frozen=lambda name: name.startswith(("embedding", "blocks.0")), shapes=True),
    "only biases train": Case(frozen=lambda name: "bias" not in name, shapes=True),
    "checkpoints": Case(reentrant=False),
    # The second run makes the block's output again.
    "reentrant checkpoints": Case(reentrant=True, excess=0.07),
    "forward only": Case(optimizer=None, shapes=True),
}


class Training:
    """A small language model. Its parts are the head, each block and the tail."""

    def __init__(self, case: Case) -> None:
        torch.manual_seed(0)
        self.case = case
        self.model = model = nn.Module()
        model.embedding = nn.Embedding(WORDS, WIDTH)
        # The profiler names a module by its class.
        block = type("Block", (nn.Sequential,), {})
        model.blocks = nn.ModuleList(block(case.block()) for _ in range(LAYERS))
        model.output = type("LMHead", (nn.Sequential,), {})(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS, False)
        )
        if case.tied:
            model.output[1].weight = model.embedding.weight
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not case.frozen(name))
        model.train(case.optimizer is not None)
        self.parts = [model.embedding, *model.blocks, model.output]
        self.optimizer = case.optimizer and case.optimizer(model.parameters())
        self.tokens = torch.randint(WORDS, (BATCH, LENGTH))

    def forward(self) -> Any:
        with torch.autocast("cpu", enabled=self.case.autocast):
            hidden = self.model.embedding(self.tokens)
            for block in self.model.blocks:
                if self.case.reentrant is None:
                    hidden = block(hidden)
                else:
                    hidden = checkpoint(block, hidden, use_reentrant=self.case.reentrant)
            return cross_entropy(self.model.output(hidden).flatten(0, 1), self.tokens.flatten())

    def step(self) -> None:
        if self.optimizer is None:
            with torch.no_grad():
                self.forward()
            return
        self.optimizer.zero_grad(self.case.set_to_none)
        for _ in range(self.case.micro_batches):
            self.forward().backward()
        self.optimizer.step()

    def record(self, path: Path) -> None:
        for _ in range(self.case.steps_before):
            self.step()
        with profile(
            activities=[ProfilerActivity.CPU],
            with_stack=True,
            profile_memory=True,
            record_shapes=self.case.shapes,
        ) as profiler:
            for _ in range(self.case.steps):
                self.step()
        profiler.export_chrome_trace(str(path))

    def parameter_bytes(self) -> list[int]:
        """Of each part, with gradients and optimizer state but no step counters, after a step."""
        states = self.optimizer.state if self.optimizer else {}
        return [
            sum(
                tensor.nbytes
                for weight in part.parameters()
                for tensor in (weight, weight.grad, *states.get(weight, {}).values())
                if tensor is not None and tensor.dim() > 0
            )
            for part in self.parts
        ]

    def saved_and_output_bytes(self) -> tuple[list[int], list[int]]:
        """What autograd saves, by the part that made it, and what each part returns."""
        outputs: list[Any] = []
        saved: dict[int, tuple[int, Any]] = {}

        def save(tensor: Any) -> Any:
            address = tensor.untyped_storage().data_ptr()
            makers = [part for part, out in enumerate(outputs) if out.untyped_storage().data_ptr() == address]
            saved.setdefault(address, (min(*makers, len(outputs), LAYERS + 1), tensor))
            return tensor

        for part in self.parts:
            part.register_forward_hook(lambda module, inputs, output: outputs.append(output))
        with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
            self.forward()
        for older in (self.tokens, *self.model.parameters()):
            saved.pop(older.untyped_storage().data_ptr(), None)
        totals = [0] * len(self.parts)
        for maker, tensor in saved.values():
            totals[maker] += tensor.untyped_storage().nbytes()
        return totals, [output.nbytes for output in outputs]


def collectives(*arguments: object) -> subprocess.CompletedProcess[str]:
    command = [os.environ["COLLECTIVES_PROGRAM"], *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def by_part(costs: Any, field: str) -> list[float]:
    """In bytes."""
    layers = costs["layers_description"]
    head, body, tail = (
        [
            round(layer[field] * 1e6)
            for layer in layers
            if layer["type"] == kind
            for _ in range(layer["nb_layer"])
        ]
        for kind in ("HEAD", "BODY", "TAIL")
    )
    return [sum(head), *body, sum(tail)]


class Memory(unittest.TestCase):
    def setUp(self) -> None:
        torch.set_num_threads(1)
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def analyze(self, training: Training) -> Any:
        training.record(self.folder / "trace.json")
        result = collectives("analyze", self.folder / "trace.json", "--json")
        self.assertEqual(result.returncode, 0, result.stderr)
        (self.folder / "costs.json").write_text(result.stdout)
        return json.loads(result.stdout)

    def plan(self, limit: float, *flags: str) -> subprocess.CompletedProcess[str]:
        costs = self.folder / "costs.json"
        return collectives(
            "plan", costs, "--stages=1", "--micro-batches=1", f"--memory-limit={limit}", *flags
        )

    def compare(self, what: str, found: list[float], truth: list[int], most: float) -> None:
        errors = [ours / true - 1 if true else ours for ours, true in zip(found, truth, strict=True)]
        print(f"  {what}: {min(errors):+.3%} to {max(errors):+.3%}")
        self.assertTrue(min(errors) >= 0 and max(errors) <= most, f"{what}: {found}, but PyTorch has {truth}")

    def test_figures_match_pytorchs(self) -> None:
        for name, case in CASES.items():
            with self.subTest(name):
                print(name)
                training = Training(case)
                costs = self.analyze(training)
                self.compare(
                    "parameters", by_part(costs, "memory_parameter"), training.parameter_bytes(), 1e-4
                )
                saved, outputs = Training(replace(case, reentrant=None)).saved_and_output_bytes()
                blocks = [layer for layer in costs["layers_description"] if layer["type"] == "BODY"]
                self.assertEqual({layer["output_bytes"] for layer in blocks}, set(outputs[1:-1]))
                if case.optimizer is not None:
                    self.compare("activations", by_part(costs, "memory_activation"), saved, case.excess)

    def test_a_plan_recomputes_when_the_true_memory_does_not_fit(self) -> None:
        training = Training(Case())
        working = self.analyze(training)["working_memory"]
        parameters = sum(training.parameter_bytes()) / 1e6
        whole = parameters + sum(training.saved_and_output_bytes()[0]) / 1e6
        for share, recomputed in ((1.01, 0), (0.99, 1)):
            result = self.plan(share * whole + working, "--json")
            self.assertEqual(result.returncode, 0, result.stderr)
            self.assertEqual(json.loads(result.stdout)["stages"][0].get("recomputed", 0), recomputed)
        self.assertEqual(self.plan(parameters).returncode, 1)

    def test_a_plan_covers_the_true_peak(self) -> None:
        for reentrant in (None, False):
            training = Training(
                Case(tied=False, reentrant=reentrant, micro_batches=2, steps_before=0, steps=2)
            )
            self.analyze(training)
            # The profiler has seen everything allocated but the weights.
            events = json.loads((self.folder / "trace.json").read_text())["traceEvents"]
            changes = sorted(
                (each["ts"], each["args"]["Bytes"]) for each in events if each["name"] == "[memory]"
            )
            peak = max(accumulate(change for _, change in changes))
            peak += sum(weight.nbytes for weight in training.model.parameters())
            costs = json.loads((self.folder / "costs.json").read_text())
            for layer in costs["layers_description"]:
                if reentrant is not None and layer["type"] == "BODY":
                    del layer["memory_activation"]
            (self.folder / "costs.json").write_text(json.dumps(costs))
            planned = json.loads(self.plan(1000, "--json").stdout)["stages"][0]["memory"]
            self.compare(f"peak, use_reentrant={reentrant}", [round(planned * 1e6)], [peak], 0.1)

    def test_a_plan_is_refused_where_the_trace_cannot_tell(self) -> None:
        for case, advice, missing in (
            (replace(CASES["frozen layers"], shapes=False), "record_shapes=True", "memory_parameter"),
            (Case(mlp, torch.optim.RMSprop), "Record from its first step", "memory_parameter"),
            (CASES["forward only"], "record whole training steps", "memory_activation"),
        ):
            with self.subTest(advice):
                self.assertIn(advice, " ".join(self.analyze(Training(case))["analysis"]["notes"]))
                self.assertIn(missing, self.plan(1000).stderr)
        self.assertEqual(self.plan(1000, "--schedule=forward-only").returncode, 0)


if __name__ == "__main__":
    unittest.main()
