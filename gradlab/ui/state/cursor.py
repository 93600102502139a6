"""Where the user is in a report: a step, one of its tensors, and perhaps one of its ops."""

from gradlab.judge.thresholds import LIMIT
from gradlab.report import Finding, Report, Step, text
from gradlab.report.steps import OpStats, TensorStats

Place = tuple[str, int, str]  # layer, call, phase


def place_of(item: Step | Finding) -> Place:
    return item.position if isinstance(item, Finding) else (item.layer, item.call, item.phase)


class Cursor:
    def __init__(self, report: Report) -> None:
        self.report = report
        self.indices = {place_of(step): index for index, step in enumerate(report.steps)}
        self.index = self.indices.get(place_of(lead), 0) if (lead := text.lead(report)) else 0
        self.op: int | None = None
        self.opened: dict[int, tuple[OpStats, ...]] = {}  # ops that were recomputed, by step
        self.tensor_name: str | None = None
        self.axes: tuple[int, int] | None = None  # the error map's rows and columns

    @property
    def step(self) -> Step | None:
        return self.report.steps[self.index] if self.report.steps else None

    @property
    def ops(self) -> tuple[OpStats, ...]:
        return self.opened.get(self.index, self.step.ops if self.step else ())

    @property
    def tensor(self) -> TensorStats | None:
        """The one that was chosen, or else the one to blame, or else the one that flows on."""
        if (step := self.step) is None:
            return None
        usual = step.output or step.input_grad or step.worst
        if self.report.findings_at(step):
            usual = max(
                step.tensors, key=lambda tensor: ((tensor.score or 0) > LIMIT, tensor.own or 0), default=None
            )
        return next((tensor for tensor in step.tensors if tensor.name == self.tensor_name), usual)

    def go(self, index: int) -> None:
        index = max(0, min(index, len(self.report.steps) - 1))
        if index != self.index:
            self.index, self.tensor_name, self.axes = index, None, None
        self.op = None

    def move(self, by: int) -> None:
        """Inside a layer, from op to op; past its last op, on to the next step."""
        if self.op is None:
            self.go(self.index + by)
        elif 0 <= self.op + by < len(self.ops):
            self.op += by
        else:
            self.go(self.index + (by > 0))

    def visit(self, layer: str, phase: str | None = None, call: int | None = None) -> bool:
        """Go to a layer: to its finding if it has one, and otherwise in the direction that we are in."""
        steps = self.report.steps
        here = self.step.phase if self.step else None

        def rank(index: int) -> tuple[bool, ...]:
            step = steps[index]
            wanted = phase not in (None, step.phase), call not in (None, step.call)
            return *wanted, not self.report.findings_at(step), step.phase != here

        found = [index for index, step in enumerate(steps) if step.layer == layer]
        if not found:  # a container: what leaves it is the result of its last layer
            found = [index for index, step in enumerate(steps) if step.layer.startswith(f"{layer}.")][::-1]
        if found:
            self.go(min(found, key=rank))
        return bool(found)

    def next_finding(self) -> None:
        stops = sorted(
            self.indices[place] for place in map(place_of, self.report.findings) if place in self.indices
        )
        if stops:
            self.go(next((index for index in stops if index > self.index), stops[0]))

    def enter(self) -> None:
        if self.ops:
            self.op = next((index for index, op in enumerate(self.ops) if op.guilty), 0)
