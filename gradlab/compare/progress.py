"""The bar of a long comparison."""

from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from gradlab.compare.pipeline import Progress


@contextmanager
def progress_bar(progress: bool | Progress) -> Iterator[Progress | None]:
    if not isinstance(progress, bool) or not progress:
        yield progress or None
        return
    with tqdm(desc="Comparing", unit="layer", delay=3, leave=False) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield advance
