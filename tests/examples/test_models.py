import numpy as np
import pytest

import gradlab as gl
from gradlab.examples import digits, photographs

VARIANTS = [
    ("conv1d_norm", {}),
    ("conv1d_norm", {"norm": "instance"}),
    ("unet", {}),
    ("mlp_batchnorm", {}),
    ("mlp_batchnorm", {"training": False}),
    ("mish_mlp", {}),
    ("groupnorm_cnn", {}),
    ("groupnorm_cnn", {"head": "sigmoid"}),
]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_the_loss_falls(name, options, dtype, device):
    example = gl.examples.load(name, **options)
    model, x, target = (
        example.model.to(device, dtype),
        example.inputs.to(device, dtype),
        example.target.to(device),
    )
    optimizer, losses = example.optimizer(), []
    for _ in range(12):
        optimizer.zero_grad()
        loss = example.loss(model(x), target)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]
    assert all(value.isfinite().all() for value in model.state_dict().values())


def test_the_full_size_unet(device):
    example = gl.examples.load("unet", size=256)
    y = example.model.to(device)(example.inputs.to(device))
    example.loss(y, example.target.to(device)).backward()
    assert y.shape == (1, 1, 256, 256)
    assert all(p.grad.isfinite().all() and p.grad.any() for p in example.model.parameters())


@pytest.mark.parametrize("name", sorted({name for name, _ in VARIANTS}))
def test_the_seed_alone_decides_an_example(name):
    def output(**options):
        example = gl.examples.load(name, **options)
        return example.model(example.inputs).tolist()

    gl.manual_seed(0)
    expected = gl.rand(1).item()
    gl.manual_seed(0)
    assert output() == output() != output(seed=1)
    assert gl.rand(1).item() == expected
    assert name in gl.examples.names()


@pytest.mark.parametrize("loader", [digits, photographs])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_images(loader, channels):
    images, labels = loader(size=13, channels=channels, batch=5, seed=1)
    assert (images.shape, images.dtype) == ((5, channels, 13, 13), np.float32)
    assert (labels.shape, labels.dtype) == ((5,), np.int64)
    assert 0 <= images.min() < images.mean() < images.max() <= 1


def test_digits_keep_their_labels():
    from sklearn.datasets import load_digits

    data = load_digits()
    for image, label in zip(*digits(batch=20), strict=True):
        assert label in data.target[(data.images == 16 * image).all((1, 2))]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: gl.examples.load("u-net"), "Choose one of conv1d_norm, unet"),
        (lambda: gl.examples.load("unet", width=3), "no option 'width'. It takes size, batch, seed"),
        (lambda: gl.examples.load("unet", size=30), "multiple of 4"),
        (lambda: digits(batch=0), "batch must be"),
        (lambda: photographs(size=100_000), "above the limit"),
    ],
)
def test_a_wrong_option_is_explained(action, message):
    with pytest.raises((TypeError, ValueError), match=message):
        action()
