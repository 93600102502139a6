"""Mistakes in the loop. Each has a correct twin, which must stay quiet."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradlab as gl
from tests.watch.loops import batches, network, train


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05)


def only_frozen_weights(wrong, device):
    model = network(device)
    model[1].requires_grad_(False)
    optimizer = torch.optim.SGD((model[1] if wrong else model).parameters(), 0.1)
    return model, optimizer, lambda: train(model, optimizer, batches(4, device))


def head_replaced(wrong, device):
    model = network(device)
    optimizer = sgd(model)

    def loop():
        train(model, optimizer, batches(10, device))
        model[5] = nn.Linear(16, 3).to(device)
        if not wrong:
            optimizer.add_param_group({"params": model[5].parameters()})
        train(model, optimizer, batches(4, device))

    return model, optimizer, loop


def unfrozen_later(wrong, device):
    model = network(device)
    model[1].requires_grad_(False)
    optimizer = torch.optim.SGD((model[2:] if wrong else model).parameters(), 0.1)

    def loop():
        train(model, optimizer, batches(10, device))
        train(model.requires_grad_(), optimizer, batches(4, device))

    return model, optimizer, loop


def never_cleared(wrong, device):
    model = network(device)
    optimizer = sgd(model)

    def loop():
        for x, y in batches(3, device):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            for weight in () if wrong else model.parameters():
                weight.grad.data.zero_()

    return model, optimizer, loop


def cleared_too_late(wrong, device):
    model = network(device)
    optimizer = sgd(model)

    def loop():
        for x, y in batches(4, device):
            F.cross_entropy(model(x), y).backward()
            for action in (optimizer.step, optimizer.zero_grad)[:: -1 if wrong else 1]:
                action()

    return model, optimizer, loop


def never_stepped(wrong, device):
    model = network(device)
    optimizer = sgd(model)

    def loop():
        for x, y in batches(4, device):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step if wrong else optimizer.step()

    return model, optimizer, loop


def two_optimizers(device, forgets_step, detaches):
    model = network(device)
    first, second = model[:4], model[4:]
    optimizers = [sgd(first), sgd(second)]

    def loop():
        for x, y in batches(14, device):
            model.zero_grad()
            F.cross_entropy(second(first(x).detach() if detaches else first(x)), y).backward()
            for optimizer in optimizers[forgets_step:]:
                optimizer.step()

    return model, optimizers, loop


def second_optimizer_forgotten(wrong, device):
    return two_optimizers(device, wrong, False)


def detached_before_the_loss(wrong, device):
    return two_optimizers(device, False, wrong)


class LosingAdam(torch.optim.Adam):
    """As on a back end whose in-place ops do nothing to a strided tensor."""

    def step(self):
        kept = [(w, w.detach().clone()) for w in self.param_groups[0]["params"] if not w.is_contiguous()]
        super().step()
        for weight, values in kept:
            weight.data.copy_(values)


def strided_weight(wrong, device):
    model = network(device)
    if wrong:
        model[5].weight = nn.Parameter(model[5].weight.detach().T.contiguous().T)
    optimizer = LosingAdam(model.parameters())
    return model, optimizer, lambda: train(model, optimizer, batches(4, device))


def uneven_tokens(wrong, device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20)).to(device)
    optimizer, counts = sgd(model), (5, 31, 10, 28)

    def loop():
        for count in counts:
            tokens, labels = torch.randint(20, (2, 32), device=device)
            labels[count:] = -100
            loss = F.cross_entropy(model(tokens), labels, reduction="mean" if wrong else "sum")
            (loss / (4 if wrong else sum(counts))).backward()
        optimizer.step()

    return model, optimizer, loop


class Drawn(torch.utils.data.Dataset):
    def __init__(self, shared):
        self.generator, self.shared = np.random.default_rng(0), shared

    def __len__(self):
        return 96

    def __getitem__(self, index):
        generator = self.generator if self.shared else np.random.default_rng(index)
        x = generator.standard_normal(8, np.float32)
        return x, x[:3].argmax()


def workers_share_a_generator(wrong, device):
    model, loader = network(device), torch.utils.data.DataLoader(Drawn(wrong), 16, num_workers=2)
    optimizer = sgd(model)
    return model, optimizer, lambda: train(model, optimizer, ([t.to(device) for t in b] for b in loader))


def left_in_eval_mode(wrong, device):
    model = network(device)
    optimizer = sgd(model)

    def loop():
        for _ in range(2):
            train(model, optimizer, batches(3, device))
            with torch.no_grad():
                model.eval()(torch.ones(2, 8, device=device))
            if not wrong:
                model.train()[2].eval()  # one frozen batch norm

    return model, optimizer, loop


def regression(device, rate, shape, steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    data = [(x, x[:, 0].view(shape)) for x, _ in batches(steps, device)]
    return model, optimizer, lambda: train(model, optimizer, data, lambda out, y: ((out - y) ** 2).mean())


def rate_too_high(wrong, device):
    return regression(device, 2.0 if wrong else 0.05, (-1, 1), 4)


def target_lacks_an_axis(wrong, device):
    return regression(device, 0.05, (-1,) if wrong else (-1, 1), 2)


def softmax_in_the_model(wrong, device):
    model = network(device).append(nn.Softmax(1) if wrong else nn.Identity())
    optimizer = sgd(model)
    return model, optimizer, lambda: train(model, optimizer, batches(2, device), nn.CrossEntropyLoss())


MISTAKES = {
    only_frozen_weights: ("not_optimized", "`2.weight`"),
    head_replaced: ("not_optimized", "`5.weight` and `5.bias`"),
    unfrozen_later: ("not_optimized", "`1.weight`"),
    never_cleared: ("stale_gradient", "`1.weight`"),
    cleared_too_late: ("not_updated", "cleared after"),
    never_stepped: ("not_updated", "ran 4 times"),
    second_optimizer_forgotten: ("not_updated", "has taken no step"),
    detached_before_the_loss: ("not_updated", "never reaches it"),
    strided_weight: ("not_updated", "`5.weight` unchanged"),
    uneven_tokens: ("uneven_weighting", "5, 31, 10 and 28 tokens"),
    workers_share_a_generator: ("repeated_batch", "2 times in a row"),
    left_in_eval_mode: ("eval_mode", "`2` and `3`"),
    rate_too_high: ("divergence", "the loss grew"),
    target_lacks_an_axis: ("broadcast", "(16, 1) against a target of shape (16,)"),
    softmax_in_the_model: ("double_softmax", "a softmax in the model"),
}


@pytest.mark.parametrize("given", [True, False], ids=["given", "found"])
@pytest.mark.parametrize("wrong", [True, False], ids=["wrong", "twin"])
@pytest.mark.parametrize("make", MISTAKES)
def test_a_mistake_is_one_finding_and_one_warning(make, wrong, given, tmp_path, device):
    model, optimizer, loop = make(wrong, device)
    with (
        warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as told,
        gl.watch(*(model, optimizer) * given, folder=tmp_path, check=False) as watch,
    ):
        loop()
    cause, words = MISTAKES[make]
    told = [str(warning.message) for warning in told if warning.category is RuntimeWarning]
    told = [words for words in told if "os.fork()" not in words]  # JAX's, if another test has loaded it
    assert [finding.cause for finding in watch.findings] == [cause] * wrong and len(told) == wrong, told
    for finding in watch.findings:
        assert words in finding.evidence and finding.fix in told[0] and ".py:" in finding.source
    saved = gl.load(watch.report.save(tmp_path / "run.gradlab"))
    assert [finding.cause for finding in saved.findings] == [cause] * wrong


def test_a_nan_that_ends_a_divergence_is_put_down_to_it(tmp_path):
    model, optimizer, loop = regression("cpu", 2.0, (-1, 1), 30)
    with (
        pytest.warns(RuntimeWarning, match="divergence"),
        pytest.raises(gl.TrainingFault) as caught,
        gl.watch(model, optimizer, folder=tmp_path),
    ):
        loop()
    assert caught.value.report.culprit.cause == "divergence" and not caught.value.report.ok


def test_master_weights_and_an_unwatched_second_optimizer_are_no_mistake(tmp_path):
    model = network()
    masters = copy.deepcopy(model[1])
    optimizers = sgd(masters), torch.optim.SGD(model[2:].parameters(), 0.1)
    with warnings.catch_warnings(action="error"), gl.watch(model, optimizers[0], folder=tmp_path) as watch:
        for step, (x, y) in enumerate(batches(12)):
            F.cross_entropy(model(x), y).backward()
            for master, weight in zip(masters.parameters(), model[1].parameters(), strict=True):
                master.grad, weight.grad = weight.grad, None
            for optimizer in optimizers[: 1 + (step % 6 == 5)]:
                optimizer.step()
                optimizer.zero_grad()
            model[1].load_state_dict(masters.state_dict())
    assert not watch.findings and watch.log.updates == 12


def test_gradlabs_own_core_has_the_same_checks(tmp_path):
    model = gl.nn.Chain(gl.nn.Linear(8, 3), gl.nn.Softmax(dim=1))
    optimizer = gl.optim.SGD(model.parameters(), lr=0.1)
    with warnings.catch_warnings(action="ignore"), gl.watch(model, optimizer, folder=tmp_path) as watch:
        for x, y in batches(3):
            gl.nn.cross_entropy(model(gl.tensor(x.numpy())), gl.tensor(y.numpy())).backward()
            optimizer.step()
    assert [finding.cause for finding in watch.findings] == ["double_softmax", "stale_gradient"]
