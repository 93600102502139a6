"""The progress bar of a long comparison."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tqdm import tqdm

from gradlab.compare.pipeline import Progress
from gradlab.report import Report, text

_DELAY = 3  # seconds before the bar appears


class Bar(NamedTuple):
    advance: Progress = lambda done, total: None
    show: Callable[[Report], None] = lambda report: None  # a verdict, while its fixes are still being tried


@contextmanager
def progress_bar(progress: bool | Progress) -> Iterator[Bar]:
    if progress is not True:
        yield Bar(progress) if progress else Bar()
        return
    with tqdm(desc="Comparing", unit="layer", delay=_DELAY, leave=False) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        def show(report: Report) -> None:
            if not bar.disable and bar.format_dict["elapsed"] > _DELAY:
                bar.write(text.printable(f"{report.verdict}\nTrying fixes..."), file=bar.fp)
                bar.set_description("Trying fixes", refresh=False)

        yield Bar(advance, show)
