"""Narrow a fault of `torch.compile` down to a submodule, and to the stage that brings it in."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from gradlab.compare.comparer import Comparer
from gradlab.compare.request import Request
from gradlab.frameworks.modules import join
from gradlab.report import Finding, Report

_STAGES = {"eager": "Dynamo, which captures the graph", "aot_eager": "AOTAutograd, which decomposes the ops"}
Compiler = Callable[[Any], Any]


def narrowed(comparer: Comparer, report: Report) -> Report:
    fault = report.culprit
    kinds = {step.layer: step.kind for step in report.steps}
    if not (fault and kinds.get(fault.layer, "").startswith("compiled ")) or fault.cause == "crash":
        return report
    run = comparer.sides(report.on, report.against).tested
    call = run.find((fault.layer, fault.call))
    if call is None or not hasattr(module := comparer.engine.layer(call), "dynamo_ctx"):
        return report
    search, inputs = _Search(report, module.dynamo_ctx), run.arguments(call, call.feed)
    if search.differs(module._orig_mod, inputs, lambda module: module):  # its eager self is at fault too
        return report
    names, part, inputs = search.smallest([fault.layer], module._orig_mod, inputs)
    compilers = {
        words: partial(sys.modules["torch"].compile, backend=name) for name, words in _STAGES.items()
    }
    stages = (words for words, compiler in compilers.items() if search.differs(part, inputs, compiler))
    stage = next(stages, "the backend, such as Inductor, which generates the kernels")
    where = (
        " to ".join(f"`{name}`" for name in dict.fromkeys((names[0], names[-1])) if name) or "the whole model"
    )
    evidence = f"{fault.evidence} The smallest part that differs when it is compiled alone is {where}."
    evidence += f" The difference is introduced by {stage}."
    fix = f"Keep {where} out of the compiled graph, with torch.compiler.disable, and report it to PyTorch."
    better: Finding = replace(fault, layer=names[0], evidence=evidence, fix=fix)
    steps = [
        replace(step, layer=names[0], kind=f"compiled {type(part).__name__}")
        if fault in report.findings_at(step)
        else step
        for step in report.steps
    ]
    return replace(
        report, steps=steps, findings=[better if finding is fault else finding for finding in report.findings]
    )


class _Search:
    def __init__(self, report: Report, compiler: Compiler) -> None:
        self._on, self._against, self._seed, self._compiler = (
            replace(report.on, layers={}, keep_wide=()),
            report.against,
            report.seed,
            compiler,
        )

    def _comparer(self, module: Any, inputs: Any) -> Comparer:
        return Comparer(Request(module, inputs, seed=self._seed))

    def differs(self, module: Any, inputs: Any, compiler: Compiler) -> bool:
        # Past its limit of variants, the compiler would quietly run a part eagerly.
        with sys.modules["torch._dynamo"].config.patch(cache_size_limit=256):
            comparer = self._comparer(compiler(module), inputs)
            return comparer.report(self._on, self._against, try_fixes=False).culprit is not None

    def smallest(self, names: list[str], module: Any, inputs: Any) -> tuple[list[str], Any, Any]:
        for inner, part, given in self._parts(module, inputs):
            if self.differs(part, given, self._compiler):
                found = [join(names[0], name) for name in inner]
                return self.smallest(found, part, given) if len(inner) == 1 else (found, part, given)
        return names, module, inputs

    def _parts(self, module: Any, inputs: Any) -> Iterator[tuple[list[str], Any, Any]]:
        """Each child with what it is given; then, since layers are fused, each run of a sequence's."""
        engine = self._comparer(module, inputs).engine
        run = engine.record(self._on)
        children = {call.layer: call for root in run.calls[-1:] for call in reversed(root.children.values())}
        calls = list(children.values())[::-1]
        for call in calls:
            yield [call.layer], engine.layer(call), run.arguments(call, call.feed)
        if isinstance(module, sys.modules["torch"].nn.Sequential) and len(calls) == len(module):
            for length in range(2, len(calls)):
                for start in range(len(calls) - length + 1):
                    names = [call.layer for call in calls[start : start + length]]
                    yield (
                        names,
                        module[start : start + length],
                        run.arguments(calls[start], calls[start].feed),
                    )
