"""Compare what the two models returned: its structure, shapes, dtypes and values."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from gradlab.backend.dtypes import limits
from gradlab.diff import likeness
from gradlab.diff.alignment import aligned_places
from gradlab.diff.matching import RECOGNISABLE, Match, distance, relative, worst_row
from gradlab.diff.pairing import rounding_of, within
from gradlab.diff.state import DiffState
from gradlab.diff.tracks import Node, Output, Track, Tracks
from gradlab.judge.thresholds import LIMIT
from gradlab.report import Finding
from gradlab.report.text import percent, plural

_CHECK_CODE = "Compare this layer's code in the two models."
_TIES = 4  # integers may differ in this many times the share by which the floats before them do


def judge_outputs(state: DiffState) -> None:
    if state.mine.recording.is_dump or state.theirs.recording.is_dump:
        _judge_dump(state)
        return
    mine, theirs = dict(state.mine.outputs), dict(state.theirs.outputs)
    pairs = [(mine.pop(name), theirs.pop(name)) for name in list(mine) if name in theirs]
    _set_caches_aside(state, mine, state.theirs)
    _set_caches_aside(state, theirs, state.mine)
    # A ported model may use different names for its outputs. The closest pairs are taken first.
    options = [(_gap(state, a, b), a, b) for a in mine.values() for b in theirs.values()]
    for gap, a, b in sorted(options, key=lambda option: option[0]):
        if a.name in mine and b.name in theirs and (gap < math.inf or not pairs):
            pairs.append((mine.pop(a.name), theirs.pop(b.name)))
    examined = [_judge_pair(state, a, b) for a, b in pairs]
    # Another argument, such as labels, may give the reference more to return.
    if theirs and state.mine.arguments >= state.theirs.arguments:
        _judge_missing(state, min(theirs, key=_is_nested))
        theirs = {}
    if extra := [*mine, *theirs]:
        state.notes.append(
            f"Not compared: {plural(len(extra), 'output')} that only one run returns, such as `{extra[0]}`."
        )
    if not any(examined) and not state.has_error and not state.unexamined:
        state.unexamined.append("The two runs have no output that can be compared.")


def _set_caches_aside(state: DiffState, outputs: dict[str, Output], other: Tracks) -> None:
    """Remove the outputs that stand where the other run returned a cache object, as a tuple of it does."""
    for cache in other.recording.caches:
        for name in [name for name in outputs if name.startswith(f"{cache}.")]:
            del outputs[name]
            state.note_once(cache, f"Not compared: `{cache}`, which is a cache object in one of the runs.")


def _is_nested(name: str) -> bool:
    return name.count(".") > 2


def _judge_missing(state: DiffState, name: str) -> None:
    """It is not counted as an error if it may be a cache in a plain tuple, or follow from the batching."""
    evidence = f"The reference returns `{name}`, but the tested model does not."
    if _is_nested(name):
        state.unexamined.append(f"{evidence} If it is a cache, record both runs without one.")
    elif state.same_batches:
        _blame(state, evidence)
    else:
        state.unexamined.append(evidence)


def _gap(state: DiffState, a: Output, b: Output) -> float:
    if a.track and b.track:
        match = compare(state, a.track, b.track)
        return min(match.distance, 2.0) if match else math.inf
    return 1.0 if not (a.track or b.track) and a.shapes == b.shapes else math.inf


def compare(state: DiffState, mine: Track, theirs: Track) -> Match | None:
    """Compare row by row, unless the inputs were batched differently. None if the shapes do not fit."""
    options = [
        Match(mine, theirs, (axis, other), by_name=True, in_order=True)
        for axis, width in mine.widths.items()
        for other, their_width in theirs.widths.items()
        if width == their_width
    ]
    found = []
    for match in options[:1] if mine.shapes == theirs.shapes else options:
        a, b = match.rows()
        if len(a) == len(b):
            found.append(replace(match, distance=distance(a, b)))
        if state.same_batches:
            shape, other = mine.shapes[0], theirs.shapes[0]
            swapped = len(shape) == 3 and shape != other == (shape[1], shape[0], shape[2])
            if not (swapped and len(mine.shapes) == 1 and match.axes == (-1, -1)):
                continue
            order = np.arange(len(a))  # time first on one side, and batch first on the other
            places = order, order.reshape(other[:2]).T.ravel()
        elif match.has_telling_rows and not (found and found[-1].distance <= state.tolerance):
            places = aligned_places(match)
        else:
            continue
        gap = distance(a[places[0]], b[places[1]])
        found.append(replace(match, in_order=False, pairs=places, distance=gap))
    return min(found, key=lambda match: match.distance, default=None)


def _judge_pair(state: DiffState, a: Output, b: Output) -> bool:
    """Whether the two could be compared."""
    forms = f"`{a.name}` is {a.form}, and the reference's is {b.form}."
    # A ported model may use a different layout for its output.
    ours, others = ((tracks.recording.model, tracks.nodes.keys()) for tracks in (state.mine, state.theirs))
    same_model = ours == others
    if bool(a.track) != bool(b.track) or (state.same_batches and same_model and a.shapes != b.shapes):
        return _blame(state, f"The model's {forms}")
    if not (a.track and b.track):
        return _judge_exactly(state, a, b)
    if (match := compare(state, a.track, b.track)) is None:
        widths_fit = set(a.track.widths.values()) & set(b.track.widths.values())
        whole = a.track.is_whole and b.track.is_whole
        if state.same_batches and not whole and sorted(a.shapes[0]) == sorted(b.shapes[0]):
            state.unexamined.append(f"The model's {forms} Record both with whole=True to compare them.")
        elif state.same_batches or not (widths_fit or len(a.shapes[0]) < 2):
            return _blame(state, f"The model's {forms}")
        else:
            state.notes.append(
                f"`{a.name}` was not compared, since the two runs batch their samples differently."
            )
        return False
    if a.values[0].dtype != b.values[0].dtype and state.mine.config.dtype == state.theirs.config.dtype:
        fix = "Look for a cast, or a constant of another dtype."
        state.add(
            state.mine.root, Finding("", "forward", "warning", "dtype_leak", f"The model's {forms}", fix)
        )
    _count_rows(state, a.name, match)
    return _judge_values(state, a.name, match)


def _judge_values(state: DiffState, name: str, match: Match) -> bool:
    a, b = match.paired_rows()
    spoiled = _nonfinite_difference(match)
    state.output_errors[name] = math.inf if spoiled else relative(a, b)
    if spoiled:
        return _blame(state, f"The model's `{name}` {spoiled}.")
    if match.mine.has_nans:
        state.unexamined.append(f"The model's `{name}` contains NaN in both runs.")
        return False
    rounding = rounding_of(match, state.forward_rounding)
    is_far = match.distance > max(within(rounding), LIMIT * state.rerouted)
    if not (is_far or state.row_stands_out(worst_row(match), rounding)):
        return True
    seen = state.matches.get(match.mine)
    if seen and match.mine in state.doubtful and seen.distance > match.distance / 2:
        if not state.has_error and match.mine not in state.near_ties:
            state.unexamined.append(
                f"Rounding alone makes `{name}` differ from the reference by {percent(match.distance)}, "
                "which is large enough to hide a fault. Record both runs in float32."
            )
        return True
    evidence = f"The model's `{name}` differs from the reference by {percent(relative(a, b))}."
    place = match.mine.maker if state.mine.recording.is_dump else None
    return _blame(state, f"{evidence} {likeness.describe_difference(match)}".strip(), place)


def _nonfinite_difference(match: Match) -> str | None:
    for track, other, words in (
        (match.mine, match.theirs, "contains {}, but the reference does not"),
        (match.theirs, match.mine, "contains no {}, but the reference does"),
    ):
        if kind := track.nonfinite_unlike(other):
            return words.format(kind)
    a, b = (track.recording.arrays[track.numbers[0]] for track in match.tracks)
    in_both = all(value.infs or value.nans for value in match.mine.values + match.theirs.values)
    if in_both and match.in_order and not match.sketched and a.shape == b.shape:
        either = ~(np.isfinite(a) & np.isfinite(b))
        if not np.array_equal(a[either].astype(np.float64), b[either].astype(np.float64), equal_nan=True):
            return "has NaN or Inf at different positions than the reference"
    return None


def _count_rows(state: DiffState, name: str, match: Match) -> None:
    real, used = match.real_rows(), match.places()
    counts = [len(rows) for rows in match.rows()]
    if padding := max(count - len(rows) for count, rows in zip(counts, real, strict=True)):
        state.note_once("padding", f"{padding:,} positions of `{name}` are padding, and were not compared.")
    left = [len(rows) - len(places) for rows, places in zip(real, used, strict=True)]
    if not match.in_order and max(left) > 0:
        side = int(left[1] > left[0])
        track, state.rows_left_out = match.tracks[side], True
        samples = [sum(shape[0] for shape in other.shapes) for other in (track, match.tracks[1 - side])]
        fewer = samples[0] - samples[1] if len(match.mine.shapes) == len(match.theirs.shapes) else 0
        whose = ("the tested run", "the reference")[side]
        note = (
            f"{left[side]:,} of {len(real[side]):,} rows of `{name}` are only in {whose}, and were not "
            "compared"
        )
        state.note_once("rows", note + f": {fewer:,} of its {samples[0]:,} samples" * (fewer > 0) + ".")


def _judge_exactly(state: DiffState, a: Output, b: Output) -> bool:
    """Integers and booleans, and any other kind of tensor that was kept whole."""
    x, y = _flat(a), _flat(b)
    if any(value.kept != "whole" for value in a.values + b.values):
        state.unexamined.append(f"The model's `{a.name}` is {a.form}, which cannot be examined.")
        return False
    if x.size != y.size and state.same_batches:
        return _blame(state, f"The model's `{a.name}` is {a.form}, and the reference's is {b.form}.")
    rounding = max(state.forward_rounding, state.rerouted)
    if x.dtype.kind == "c" and x.size == y.size:
        share, allowed = distance(x, y), within(max(rounding, limits("float32").roundoff))
    else:
        share = float((x != y).mean()) if x.size == y.size and x.size else float(x.size != y.size)
        allowed = min(_TIES * LIMIT * rounding + bool(rounding > state.floor) / max(x.size, 1), RECOGNISABLE)
    if (
        share > allowed
        and not state.same_batches
        and (x.size != y.size or a.shapes[0][1:] != b.shapes[0][1:])
    ):
        state.notes.append(
            f"`{a.name}` was not compared, since the two runs batch their samples differently."
        )
        return False
    words = f"`{a.name}` differs from the reference's in {percent(share)} of its elements"
    if not share <= allowed:
        first = int((x != y).argmax())
        return _blame(state, f"The model's {words}. The first of them is {x[first]} instead of {y[first]}.")
    state.notes += [f"{words}, which rounding near a tie can cause."] * bool(share and x.dtype.kind != "c")
    return True


def _blame(state: DiffState, evidence: str, place: Node | None = None) -> bool:
    """Report an output's difference at the layer where it starts, unless an error explains it already."""
    if state.has_error:
        return True
    blamed = place or state.mine.root
    for node in () if place else reversed(state.mine.returned):
        twin = state.twin_of(node)
        if not (twin and node.outputs and twin.outputs):
            continue
        match = compare(state, *(next(iter(side.outputs.values())) for side in (node, twin)))
        differs = match is None or match.distance > state.tolerance or _nonfinite_difference(match)
        if not differs:
            break
        blamed = node
    ours = {state.matcher.twin_name(layer) for layer, _ in state.mine.nodes}
    last = next((node for node in reversed(state.theirs.returned) if not node.children), None)
    if (
        last
        and last.key[0] not in ours
        and 2 * len(ours & {key[0] for key in state.theirs.nodes}) > len(ours)
    ):
        evidence += f" The tested run never calls the reference's last layer, `{last.key[0]}`."
    state.add(blamed, Finding("", "forward", "error", "mismatch", evidence, _CHECK_CODE))
    return True


def _holds_integers(output: Output) -> bool:
    return all(array.size and array.dtype.kind in "iub" for array in output.arrays)


def _judge_dumped_integers(state: DiffState, output: Output, known: Tracks, dump: Tracks) -> bool:
    """Compare an integer or boolean output with the closest tensor in the dump. False if there is none."""
    numbers: dict[str, list[int]] = defaultdict(list)
    for call in dump.recording.calls:
        numbers[call.layer] += call.outputs.values()
    expected, arrays = _flat(output), dump.recording.arrays
    # Token ids and masks often have the output's size, and are not its counterpart.
    others = [array.ravel() for array in known.recording.arrays.values() if array.dtype.kind in "iub"]
    candidates = []
    for found in filter(None, numbers.values()):
        if sum(arrays[number].size for number in found) != expected.size:
            continue
        values = [dump.recording.values[number] for number in found]
        candidate = Output(output.name, values, [arrays[number] for number in found], None)
        if np.array_equal(_flat(candidate), expected):
            return True
        is_another = any(np.array_equal(_flat(candidate), other) for other in others)
        if _holds_integers(candidate) and not is_another:
            candidates.append(candidate)
    if not candidates:
        _not_in_dump(state, output.name, output.form)
        return False
    closest = min(reversed(candidates), key=lambda candidate: int((_flat(candidate) != expected).sum()))
    return _judge_exactly(state, *((output, closest) if known is state.mine else (closest, output)))


def _not_in_dump(state: DiffState, name: str, form: str) -> None:
    state.unexamined.append(
        f"The model's `{name}` ({form}) has no counterpart in the dump. Add it to the dump."
    )


def _flat(output: Output) -> np.ndarray:
    return np.concatenate([array.ravel() for array in output.arrays])


def _judge_dump(state: DiffState) -> None:
    """A dump does not say which of its tensors are outputs. The other side's must be among them."""
    known = state.mine if not state.mine.recording.is_dump else state.theirs
    dump = state.theirs if known is state.mine else state.mine
    ends = known.all[-1:] if known.recording.is_dump else [o.track for o in known.outputs.values() if o.track]
    examined = False
    for track in ends:
        name = track.maker.key[0] if track.maker and known.recording.is_dump else known.name_of(track)
        pairs = ((track, other) if known is state.mine else (other, track) for other in dump.all)
        fitting = [pair for pair in pairs if pair[0].bulk[0] == pair[1].bulk[0]]
        matches = [match for pair in fitting if (match := compare(state, *pair))]
        # The last of them is what the other engine returned, if it is anything like the output.
        best = min(reversed(matches), key=lambda match: max(match.distance, state.tolerance), default=None)
        if best and (best.distance < RECOGNISABLE or not examined):
            best = best if best.distance < RECOGNISABLE else matches[-1]
            examined |= _judge_values(state, name, best)
        else:
            _not_in_dump(state, name, f"{track.values[0].dtype} of shape {track.shapes[0]}")
    for output in () if known.recording.is_dump else known.outputs.values():
        if _holds_integers(output):
            examined |= _judge_dumped_integers(state, output, known, dump)
        elif not output.track and any(map(math.prod, output.shapes)):
            state.unexamined.append(
                f"The model's `{output.name}` is {output.form}, which cannot be examined."
            )
    if not (examined or state.has_error or state.unexamined):
        state.unexamined.append(
            "The dump has no tensor with the shape of the model's output. Add the output to the dump."
        )
