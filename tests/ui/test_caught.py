"""A caught training step in the Lab, and the watch's plot."""

import math
import warnings
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradlab as gl
from gradlab.report import text
from gradlab.ui.drawing import training, verdict
from gradlab.ui.drawing.picture import picture
from gradlab.ui.state import studies, toggling
from tests.compare.torch_faults import Fn
from tests.ui.sessions import do, draw_all
from tests.watch.loops import at_step, batches, naive_softplus, network, rooted, train, zero_at

SAMPLE = Path(__file__).parents[1] / "watch/samples/version1.gradlab"


def overflowing():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), naive_softplus(), nn.Linear(8, 3))


@pytest.mark.parametrize(("make", "spoil"), [(rooted, zero_at(5)), (overflowing, at_step(5, 1e4))])
def test_a_caught_step_opens_in_a_lab_also_after_a_restart(make, spoil, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = make()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(gl.TrainingFault) as caught, gl.watch(model, optimizer) as watch:
        plot = gl.plot_watch(watch)
        for x, _ in batches(9, spoil=spoil):
            optimizer.zero_grad()
            model(x).mean().backward()
            optimizer.step()
    fault, fresh = caught.value, make()
    assert [figure["layout"]["shapes"][0]["x0"] for figure in plot.shown["figures"]] == [5] * 3
    assert f"gl.Lab(model, {str(fault.path)!r})" in str(fault)
    for lab in (gl.Lab(fault), gl.Lab(fresh, fault.path)):
        found, wanted = lab.report.culprit, fault.report.culprit
        assert (found.layer, found.phase, found.cause) == (wanted.layer, wanted.phase, wanted.cause)
        assert torch.equal(lab.model[0].weight, model[0].weight) and not torch.equal(
            fresh[0].weight, model[0].weight
        )
        lab._session.attempt(studies.shrink, lab._session)
        assert "fails until" in lab.wait()._session.notice.text
        lab.close()


def catch(model, data, folder, loss=F.cross_entropy, **options):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with pytest.raises(gl.TrainingFault) as caught, gl.watch(model, optimizer, folder=folder, **options):
        train(model, optimizer, data, loss)
    return caught.value


@pytest.mark.parametrize("seed", range(4))
def test_the_step_has_its_own_dropout_masks(seed, tmp_path):
    def make():
        return nn.Sequential(nn.Linear(8, 2), nn.Dropout(0.1), Fn(lambda x: x.square().sum(1).sqrt()))

    torch.manual_seed(seed)
    fault = catch(make(), batches(200, seed=seed), tmp_path, lambda output, _: output.mean())
    for lab in (gl.Lab(fault), gl.Lab(make().eval(), fault.path)):
        assert lab.report.culprit == fault.report.culprit and lab.step.layer == "2"
        assert math.isnan(lab.tensors()["input"].tested.sum())
        assert f"Training step {fault.step} " in verdict.caption(lab._session)
        lab.close()


@pytest.mark.parametrize("tolerance", [None, 0.01])
@pytest.mark.parametrize("seed", range(3))
def test_a_plan_for_the_step_has_its_dropout_masks_too(seed, tolerance, tmp_path):
    """The square overflows only in a step whose mask keeps the one large element."""
    torch.manual_seed(seed)
    length = Fn(lambda x: x.square().sum(1).sqrt())
    model = nn.Sequential(nn.Dropout(0.9), length, nn.Linear(4, 1)).half()
    data = [(torch.rand(4, 64).half(), None) for _ in range(200)]
    for x, _ in data:
        x[0, 0] = 30
    fault = catch(model, data, tmp_path, lambda output, _: output.mean())
    lab = gl.Lab(fault)
    assert (lab.report.culprit.layer, lab.report.culprit.cause) == ("1", "overflow")
    do(lab._session, studies.plan_precision, tolerance)
    assert lab._session.setup.on.layers.get("1") == "float32" and lab.report.ok, lab._session.notice
    lab.close()


def test_where_a_rerun_disagrees_the_watchs_verdict_stands_and_says_so(tmp_path):
    data = [(x, x[:, :3].clone()) for x, _ in batches(3)]
    data[2][1][0, 0] = math.nan
    fault = catch(network(), data, tmp_path, F.mse_loss)
    labs = [gl.Lab(fault), gl.Lab(network(), fault.path, loss=F.mse_loss), gl.Lab(network(), fault.path)]
    for lab, disagrees in zip(labs, (False, False, True), strict=True):
        assert lab.report.culprit.cause == "invalid_data"
        assert (
            "the result differs: no fault" in " ".join(verdict.verdict(lab._session).details)
        ) == disagrees
        draw_all(lab._session)
    do(labs[2]._session, toggling.set_dtype, "on", "float64")
    assert [finding.cause for finding in labs[2].report.findings] == ["invalid_data"]
    for lab in labs:
        lab.close()


@pytest.mark.parametrize("stops", [True, False])
def test_a_spike_does_not_open_green(stops, tmp_path):
    model = nn.Linear(8, 3)
    with (
        warnings.catch_warnings(action="ignore"),
        gl.watch(model, folder=tmp_path, stop_on_spike=stops, stop=False),
    ):
        train(model, torch.optim.SGD(model.parameters(), 1e-3), batches(31, spoil=at_step(30, 1e4)))
    lab = gl.Lab(nn.Linear(8, 3), tmp_path / "gradlab-step30.gradlab")
    assert text.status(lab.report) != "clean" and verdict.verdict(lab._session).headline.endswith("spike.")
    assert (lab.step.phase, lab.report.status(lab.step)) == ("backward", "warning")
    do(lab._session, toggling.set_dtype, "on", "bfloat16")
    assert text.status(lab.report) != "clean"
    with pytest.raises(ValueError, match="holds no loss"):
        studies.train(lab._session, 1, "SGD", 0.1)
    lab.close()


@pytest.mark.parametrize(
    ("model", "name", "words"),
    [
        (nn.Sequential(nn.Linear(8, 5, bias=False)), "gradlab-step5.gradlab", r"has the shape \(4, 8\)"),
        (nn.Sequential(nn.Linear(8, 4)), "gradlab-step5.gradlab", "had no `0.bias`"),
        (nn.Linear(8, 4), "gradlab-step5.npz", "another model"),
        (None, "gradlab-step5.gradlb", "no such file.*has gradlab-step5.gradlab"),
        (None, "gradlab-step6.gradlab", "no such file"),
        (None, "other.gradlab", "Open the report alone"),
    ],
)
def test_a_wrong_model_or_path_is_explained(model, name, words, tmp_path):
    fault = catch(rooted(), batches(9, spoil=zero_at(5)), tmp_path, lambda output, _: output.mean())
    fault.report.save(tmp_path / "other.gradlab")
    with pytest.raises((ValueError, OSError), match=words):
        gl.Lab(model or rooted(), str(tmp_path / name))


def test_a_step_of_the_first_format_still_opens():
    lab = gl.Lab(rooted(), SAMPLE)
    assert (lab.report.culprit.layer, lab.report.culprit.cause) == ("1", "singularity")
    assert math.isnan(lab.tensors()["input"].tested.sum())
    lab.close()


def test_the_plot_has_every_layer_the_loss_the_update_ratio_and_the_findings(tmp_path):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(50)), nn.Linear(8, 3))
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    with (
        warnings.catch_warnings(action="ignore"),
        gl.watch(model, optimizer, folder=tmp_path, every=2) as watch,
    ):
        for x, y in batches(5):
            before = torch.cat([weight.detach().ravel() for weight in model[50].parameters()])
            (loss := F.cross_entropy(model(x), y)).backward()
            optimizer.step()
            losses.append(loss.item())
    change = torch.cat([weight.detach().ravel() for weight in model[50].parameters()]) - before
    shown = training.watch(watch.log, "Update / weight")
    loss, _, layers = (figure["data"][0] for figure in shown["figures"])
    assert loss["y"] == pytest.approx(losses) and len(layers["z"]) == 51 and layers["x"][:3] == [0, 2, 4]
    assert 10 ** layers["z"][50][2] == pytest.approx((change.norm() / before.norm()).item())
    assert [finding["cause"] for finding in shown["findings"]] == ["Step 1. Layer 0: stale gradient"]
    assert (
        ElementTree.fromstring(picture(shown["figures"], ["a", "b", "<c>"])).find(".//{*}polyline")
        is not None
    )
