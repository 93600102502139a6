"""A step may be split into micro-batches or over ranks. Each pass's loss then has a factor of its own."""

from dataclasses import replace

import numpy as np

from gradlab.diff import likeness
from gradlab.diff.ends import compare
from gradlab.diff.matching import distance, forget_rows
from gradlab.diff.state import DiffState
from gradlab.judge.thresholds import LIMIT
from gradlab.report import Finding
from gradlab.report.findings import Cause


def take_out_factors(state: DiffState) -> None:
    """Scale the activations' gradients so that they can be compared. The weights' gradients stay as they are.

    If the factors are wrong, `state.weighting` says so, for the case that those turn out to differ.
    """
    last = (state.matches.get(track) for track in reversed(state.mine.all) if track.gradient)
    seen = next(
        (
            match
            for match in last
            if match and match.theirs.gradient and match.mine.bulk[0] > len(match.mine.numbers)
        ),
        None,
    )
    forward = seen and compare(state, seen.mine, seen.theirs)
    if not forward or not (gradients := forward.of_gradients()) or gradients.distance == np.inf:
        return
    places = forward.places()
    a, b = (rows[place] for rows, place in zip(gradients.rows(), places, strict=True))
    side = int(len(forward.theirs.numbers) > len(forward.mine.numbers))
    runs = forward.tracks[side].run_of_rows(forward.axes[side])[places[side]]
    factors = {
        run: float((a * b)[runs == run].sum() / np.square(b[runs == run]).sum())
        for run in np.unique(runs).tolist()
    }
    by_row = np.array([factors[run] for run in runs.tolist()])[:, None]
    if not (np.isfinite(by_row).all() and by_row.all()) or distance(a, by_row * b) > min(
        distance(a, b) / LIMIT, state.tolerance
    ):
        return
    tracks = (state.mine, state.theirs)[side]
    tracks.gradient_scales = {run: factor if side else 1 / factor for run, factor in factors.items()}
    forget_rows()
    # DDP averages over its ranks.
    wrong = np.array(list(factors.values())) * state.theirs.ranks / state.mine.ranks
    if abs(wrong - 1).max() > state.tolerance:
        state.weighting = _finding(state, wrong, uneven=np.ptp(wrong) > state.tolerance * abs(wrong).max())


def uneven_ranks(finding: Finding) -> Finding:
    fix = (
        "Divide each rank's summed loss by the number of tokens on all ranks, and multiply it by the number "
        "of ranks."
    )
    evidence = f"The ranks are weighted unevenly. {finding.evidence}"
    return replace(finding, cause="uneven_weighting", evidence=evidence, fix=fix)


def _finding(state: DiffState, factors: np.ndarray, uneven: bool) -> Finding:
    ranks = state.mine.ranks
    cause: Cause = "uneven_weighting" if uneven else "mismatch"
    evidence = (
        f"The loss, and with it every gradient, is scaled by {factors.mean():.4g} relative to the reference."
    )
    fix = (
        "Use the same reduction and loss scale in both runs. With gradient accumulation, divide the loss "
        "by the number of micro-batches."
    )
    if uneven:
        evidence = (
            f"The {len(factors)} micro-batches are weighted unevenly: relative to the reference, their "
            f"gradients are scaled by {likeness.listed(factors)}."
        )
        fix = (
            "Sum the token losses of each micro-batch, and divide by the number of tokens in the whole "
            "optimizer step instead of the number in that micro-batch."
        )
    if ranks > 1:
        rank = state.mine.recording.environment.get("rank")
        evidence += f" This was measured on rank {rank}, allowing for the average over {ranks} ranks."
        fix = (
            f"If each rank computes the whole loss from gathered tensors, multiply it by {ranks}, or gather "
            "with gradients. If the ranks have unequal numbers of tokens, divide by their mean number."
        )
    return Finding("", "backward", "error", cause, evidence, fix)
