"""Record the calls of a model's layers: their tensors, their ops, and their real gradients."""

import itertools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from gradlab.backend.devices import device_of, is_array
from gradlab.capture.caches import Caches
from gradlab.capture.gradients import Frame, Gradients
from gradlab.capture.policy import CapturePolicy
from gradlab.frameworks.protocols import Framework, OpHooks, Tensor, paused
from gradlab.frameworks.tree import Placeholder, is_plain, leaves, map_leaves, named_arguments
from gradlab.kernels.layout import copy_of, differing
from gradlab.trace.call import Arrays, Call, Op, Port, Value


class Recorder:
    """Records each intercepted layer call that is passed to `record`. The results stay bit-identical.

    A subclass can override the `note_` methods to record more about each call.
    """

    def __init__(self, framework: Framework, hooks: OpHooks, policy: CapturePolicy) -> None:
        self.framework, self.hooks, self.policy = framework, hooks, policy
        self.gradients = Gradients(framework.autograd, hooks, policy, self)
        self.calls: list[Call] = []  # in the order in which they returned
        self.outputs: Arrays = {}  # of the model and the loss, kept in full under any policy
        self.failed: tuple[Exception, Call] | None = None  # the innermost call that raised
        self.top = Frame(Call("", 0, ""), None, wanted=False)
        self.frames = [self.top]  # the frames that are running
        self.clock = itertools.count()
        self._tags: dict[Call, Counter[str]] = defaultdict(Counter)
        self._caches, self._writes = Caches(framework), 0  # counts the ops that write in place
        self._values: dict[int, tuple[weakref.ref[Tensor], int, Value, int]] = {}
        self._in_backward = self.top  # the forward frame that owns the node that backward is running

    def note_start(self, frame: Frame, template: Any, names: dict[int, str]) -> None:
        """Before a call. `template` is its arguments, with a `Placeholder` for each tensor."""

    def note_end(self, frame: Frame, template: Any, given: dict[str, Tensor], changed: set[str]) -> None:
        """After a call. `template` is its result."""

    def note_tensor(self, call: Call, name: str, tensor: Tensor) -> None:
        pass

    def parameter_name(self, call: Call, weight: Tensor) -> str | None:
        return None

    def note_gradient_in_forward(self, through: Call | None) -> None:
        running = self.frames[-1].call
        if through is not None and through is not running:
            running.differentiates = through.differentiated_twice = True

    def note_op(self, op: Op) -> None:
        """A listener, which adds each op to the summary of the call that it belongs to."""
        frame = self.frames[-1]
        if frame is self.top and op.phase == "backward":
            frame = self._in_backward = self.gradients.owner(op.number) or self._in_backward
        op.call, self._writes = frame.call, self._writes + (op.writes or not op.builtin)
        if not op.recomputed:
            if not frame.call.compiled:
                frame.call.summary.note(op, keep_draws=not self.framework.draws_alike)
        elif op.random and self.frames[-1] is self.top:  # checkpointing runs some parent's own code again
            parent: Frame | None = frame
            while parent:
                parent.call.summary.draws_again, parent = parent.call.random, parent.parent

    # One call

    def record(
        self, call: Call, function: Callable[..., Any], args: Any, kwargs: Any, names: dict[int, str]
    ) -> Any:
        """Run and record one call.

        `names` lists, by id, the tensors that the call already holds as weights.
        """
        kind, parent, arguments = self.framework.tensor_type, self.frames[-1], named_arguments(args, kwargs)
        with paused(self.hooks):
            frame = Frame(call, parent, wanted=self.policy.wants(call, parent.call))
            simple = all(isinstance(value, kind) or is_plain(value) for value in arguments.values())
            given = leaves(arguments, kind)
            direct = given if simple else leaves(arguments, kind, objects=False)
            template = map_leaves(arguments, kind, partial(self._file_argument, frame, direct, names))
            self.note_start(frame, template, names)
            histories = {
                name: self.framework.history(given[name])
                for name in given
                if given[name] not in self._caches or name in direct
            }
            versions = {
                name: self.framework.version_of(tensor)
                for name, tensor in given.items()
                if name not in histories
            }
            carried, writes = self._caches.left_inside(parent.call, given), self._writes

        result = self.run(frame, function, args, kwargs)

        with paused(self.hooks):
            changed = {
                name for name, before in histories.items() if self.framework.history(given[name]) != before
            }
            changed |= {
                name for name, before in versions.items() if self.framework.version_of(given[name]) != before
            }
            if call.children:
                call.carried |= self._caches.left_inside(call, leaves(result, kind, "output"))
            if not simple:
                untouched = {
                    id(tensor) for name, tensor in given.items() if name in direct or name not in changed
                }
                self._caches.note(call, leaves(arguments, kind), untouched)
            for key in frame.unread if not parent.unread else ():
                self.hooks.awaited.pop(key, None)
            template = self._file_result(frame, result, given, changed)
            if self.policy.replayable and not call.builtin:
                kept = {
                    name: direct[name]
                    for name in call.differentiable & direct.keys()
                    if name not in call.passes.values()
                }
                kept = {
                    name: t
                    for name, t in kept.items()
                    if t is not result and not self._is_intact(call.feed.inputs[name], writes)
                }
                call.changed = differing(
                    {name: (self.framework.array(t), call.feed.inputs[name]) for name, t in kept.items()}
                )
            self.close(frame)
            self._report_to(parent.call, call, carried)
            self.note_end(frame, template, given, changed)
            if parent is self.top:
                self._keep_outputs(call, result)
            self.calls.append(call)
        return result

    def _file_argument(
        self, frame: Frame, direct: dict[str, Tensor], names: dict[int, str], path: str, tensor: Tensor
    ) -> Any:
        """Record an argument.

        A key-value cache holds every layer's tensors, so each is recorded only for the calls that read it.
        """
        if (
            self.framework.sees_ops
            and path not in direct
            and tensor in self._caches
            and id(tensor) not in names
        ):
            self.hooks.awaited[id(tensor)] = partial(self._file_unread, id(tensor))
            return Placeholder(frame.unread.setdefault(id(tensor), (path, tensor))[0])
        known = len(frame.call.feed.inputs)
        placeholder = self.filer(frame, frame.call.feed.inputs, names)(path, tensor)
        if len(frame.call.feed.inputs) > known:
            frame.call.arguments.append(placeholder.name)
        return placeholder

    def _file_unread(self, key: int) -> None:
        with paused(self.hooks):
            for frame in self.frames:
                if key in frame.unread:
                    path, tensor = frame.unread.pop(key)
                    self._file_argument(frame, {path: tensor}, {}, path, tensor)

    def run(self, frame: Frame, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        frame.nodes = range(start := self.gradients.switch_to(frame), start)
        self.frames.append(frame)
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if self.failed is None or self.failed[0] is not error:
                self.failed = error, frame.call
            raise
        finally:
            self.frames.pop()

    def close(self, frame: Frame) -> None:
        """Finish a call.

        This comes after tracking its results, which may recreate the graph node of a view.
        """
        frame.nodes = range(frame.nodes.start, self.gradients.switch_to(frame.parent))
        if frame.parent:
            frame.parent.children.append(frame)

    def _file_result(self, frame: Frame, result: Any, given: dict[str, Tensor], changed: set[str]) -> Any:
        call, names = frame.call, dict[int, str]()
        template = map_leaves(
            result, self.framework.tensor_type, self.filer(frame, call.outputs, names), "output"
        )
        call.results, call.ended = list(names.values()), next(self.clock)
        for name, tensor in given.items():
            returned = names.get(id(tensor))
            if returned and name not in changed and call.outputs[returned] is call.feed.inputs.get(name):
                call.passes.setdefault(returned, name)
        call.is_identity = bool(call.passes) and set(frame.results or call.results) <= call.passes.keys()
        return template

    def _report_to(self, parent: Call, child: Call, carried: set[str]) -> None:
        """A child's arguments are outputs of its parent's own code, and its results are inputs to that."""
        name = child.layer.removeprefix(f"{parent.layer}.") if parent.layer else child.layer
        count = self._tags[parent][name]
        self._tags[parent][name] += 1
        tag = child.tag = f"{name}#{count}" if count else name
        parent.children[tag] = child
        parent.carried |= {Port(tag, name) for name in carried}
        parent.differentiable |= {Port(tag, name) for name in self.frames[-1].children[-1].results}
        for name in child.arguments:
            parent.outputs[port := Port(tag, name)] = child.feed.inputs[name]
            parent.times[port] = child.started
        for name in child.results:
            parent.feed.inputs[port := Port(tag, name)] = child.outputs[name]
            parent.times[port] = child.ended

    def _keep_outputs(self, call: Call, result: Any) -> None:
        for name, tensor in leaves(result, self.framework.tensor_type, "output").items():
            if name in call.outputs and name not in call.carried:
                value = call.outputs[name]
                name = name.replace("output", "loss", 1) if call.is_loss else name
                self.outputs[name] = value if is_array(value) else copy_of(self.framework.array(tensor))

    def finish(self) -> None:
        """After backward.

        A child's gradients for its arguments are the cotangents of its parent's outputs.
        """
        self.gradients.close()
        for call in self.calls:
            for tag, child in call.children.items():
                for name in child.arguments:
                    if child.gradients.get(name) is not None:
                        call.feed.cotangents[Port(tag, name)] = child.gradients[name]
        for call in self.calls:
            exits = set(call.exits)
            for name in [name for name, a in call.feed.cotangents.items() if a is None or name not in exits]:
                del call.feed.cotangents[name]
        self._caches = Caches(self.framework)
        self.hooks.awaited.clear()
        self._values.clear()
        self.top = Frame(Call("", 0, ""), None)
        self._in_backward = self.top

    # Tensors

    def value(self, tensor: Tensor, wanted: bool) -> Value | None:
        """A tensor that is passed on unchanged is one value, in every call. None if it has no array."""
        version, known = self.framework.version_of(tensor), self._values.get(id(tensor))
        same = known is not None and known[0]() is tensor and (known[1] == version or self.policy.replayable)
        if known and same and known[1] == version and self._is_intact(known[2], known[3]):
            return known[2]
        if (array := self.framework.array(tensor)) is None:
            return None
        current = known and same and self.policy.is_current(known[2], array, wanted)
        value = known[2] if known and current else self.policy.value(array, wanted)
        self._values[id(tensor)] = weakref.ref(tensor), version, value, self._writes
        return value

    def _is_intact(self, copy: Value, writes: int) -> bool:
        """Whether a tensor still equals its copy.

        This synchronizes with the GPU, so it is checked only after an in-place op.
        """
        return (
            self.framework.sees_ops
            and writes == self._writes
            and self.policy.replayable
            and device_of(copy) != "cpu"
        )

    def filer(self, frame: Frame, into: Arrays, names: dict[int, str]) -> Callable[[str, Tensor], Any]:
        """Return a function that records a tensor once under its path, and returns its placeholder."""
        call, is_result = frame.call, into is frame.call.outputs

        def file(path: str, tensor: Tensor) -> Any:
            if id(tensor) not in names:
                if id(tensor) in self.hooks.awaited:
                    self.hooks.awaited.pop(id(tensor))()
                if (value := self.value(tensor, frame.wanted)) is None:
                    self.note_unseen(call, path, tensor, made=is_result)
                    return tensor
                while not is_result and (
                    path in into or path in call.feed.params or path in call.feed.buffers
                ):
                    path += "'"
                names[id(tensor)], into[path] = path, value
                call.times[path] = next(self.clock)
                self.note_tensor(call, path, tensor)
                if tensor.requires_grad:
                    self.follow(frame, path, tensor, is_result)
            return Placeholder(names[id(tensor)])

        return file

    def follow(self, frame: Frame, name: str, tensor: Tensor, is_result: bool) -> None:
        if not is_result:
            frame.call.differentiable.add(name)
        # A leaf that is made inside a Function may become its result, and would then lose its hooks.
        if frame.call.tracked or not tensor.is_leaf:
            # A hook on an argument that no layer returned belongs to the parent, whose own code created the
            # tensor.
            holder = frame.parent if frame.parent and not is_result else frame
            (frame.results if is_result else frame.arguments)[name] = self.gradients.follow(
                tensor, holder.call.layer
            )

    def note_unseen(self, call: Call, name: str, tensor: Tensor, made: bool) -> None:
        """Handle a tensor that has no array.

        A constant is used as it is; a result or gradient is marked unexamined.
        """
        kind = (self.framework.why_unfit(tensor) or f"a tensor of {tensor.dtype}").partition(". ")[0]
        if made:
            call.unseen.setdefault("forward", f"`{name}` is {kind}")
        if tensor.requires_grad:
            call.unseen.setdefault("backward", f"`{name}` is {kind}")
