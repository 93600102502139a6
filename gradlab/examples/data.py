"""Real images that ship with scikit-learn, so that nothing is downloaded.

The digits are the UCI "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak (CC BY 4.0).
The photographs are china.jpg and flower.jpg, from the Flickr users danielbuechele and vultilion (CC BY 2.0).
"""

from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from gradlab.nn.arguments import whole


def digits(
    size: int = 8, channels: int = 1, batch: int = 16, seed: int = 0, classes: int = 10
) -> tuple[np.ndarray, np.ndarray]:
    """Return a batch of handwritten digits, with the classes as balanced as possible.

    Args:
        size: The height and width of each image.
        channels: The number of channels. They are all the same.
        batch: The number of images.
        seed: Seeds the choice of images.
        classes: Only the digits below this number are used.

    Returns:
        Float32 images in [0, 1], of shape (batch, channels, size, size), and their integer labels.

    Example:
        >>> images, labels = gl.examples.digits(batch=4)
        >>> images.shape, labels.shape
        ((4, 1, 8, 8), (4,))
    """
    _check(size, channels, batch)
    if whole("classes", classes) > 10:
        raise ValueError(f"There are 10 classes of digits, not {classes}.")
    images, labels = _digits()
    random = np.random.default_rng(seed)
    wanted = np.resize(random.permutation(classes), batch)  # as balanced as the batch allows
    chosen = np.empty(batch, int)
    for label in range(classes):
        pool = random.permutation(np.flatnonzero(labels == label))
        chosen[wanted == label] = np.resize(pool, np.count_nonzero(wanted == label))
    planes = np.stack([_resized(images[index], size) for index in chosen])
    return np.repeat(planes[:, None], channels, axis=1), labels[chosen]


def photographs(
    size: int = 32, channels: int = 3, batch: int = 8, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return random crops of two photographs.

    Args:
        size: The height and width of each image.
        channels: One channel is grey. More than one repeat red, green and blue.
        batch: The number of images.
        seed: Seeds the choice of images.

    Returns:
        Float32 images in [0, 1], of shape (batch, channels, size, size), and their labels: 0 for the temple
        and 1 for the flower.

    Example:
        >>> images, labels = gl.examples.photographs(batch=2)
        >>> images.shape, labels.tolist()
        ((2, 3, 32, 32), [0, 1])
    """
    _check(size, channels, batch)
    random, labels, crops = np.random.default_rng(seed), np.arange(batch) % 2, []
    for label in labels:
        photograph = _photographs()[label]
        side = random.integers(min(photograph.shape[1:]) // 2, min(photograph.shape[1:]))
        top, left = (random.integers(length - side) for length in photograph.shape[1:])
        crop = photograph[:, top : top + side, left : left + side]
        planes = [_resized(plane, size) for plane in (crop if channels > 1 else [crop.mean(0)])]
        crops.append([planes[channel % 3] for channel in range(channels)])
    return np.array(crops), labels


def _check(size: int, channels: int, batch: int) -> None:
    values = whole("batch", batch) * whole("channels", channels) * whole("size", size) ** 2
    if values > 2**28:
        raise ValueError(
            f"That is {values:,} values, above the limit of {2**28:,}. Use a smaller size or batch."
        )


def _resized(plane: np.ndarray, size: int) -> np.ndarray:
    from PIL import Image

    return np.asarray(Image.fromarray(plane).resize((size, size), Image.Resampling.BILINEAR)).clip(0, 1)


@cache
def _digits() -> tuple[np.ndarray, np.ndarray]:
    # Straight from scikit-learn's file: importing the package would be a third of the Lab's first paint.
    folder = Path(str(distribution("scikit-learn").locate_file("sklearn/datasets/data")))
    table = np.loadtxt(folder / "digits.csv.gz", delimiter=",", dtype=np.int64)
    return (table[:, :64].reshape(-1, 8, 8) / 16).astype(np.float32), table[:, 64]


@cache
def _photographs() -> list[np.ndarray]:
    from sklearn.datasets import load_sample_images

    return [image.transpose(2, 0, 1).astype(np.float32) / 255 for image in load_sample_images().images]
