"""What the tests of distributed jobs share."""

import gc
from functools import wraps

from torch import distributed


def leaves_its_group(job):
    """PyTorch can deadlock if a DDP wrapper outlives its gloo group, so end the group after the job's
    locals.
    """

    @wraps(job)
    def run(*arguments):
        job(*arguments)
        gc.collect()
        distributed.destroy_process_group()

    return run
