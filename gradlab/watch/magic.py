"""The `%%gradlab` cell magic."""

import argparse
import shlex
from contextlib import suppress
from typing import Any, NoReturn

from gradlab.watch.script import Enough, add_options, has_failed, watch_for


def register(shell: Any) -> None:
    from IPython.core.error import UsageError

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise UsageError(f"{message}\n{self.format_usage()}")

    parser = Parser("%%gradlab", add_help=False, description="Run the cell inside `gl.watch()`.")
    add_options(parser.add_argument)

    def gradlab(line: str, cell: str) -> None:
        options = parser.parse_args(shlex.split(line))
        source = shell.transform_cell(cell)
        # The magic's own line counts, so that a finding's line number is the one on the screen.
        name = shell.compile.cache(f"\n{source}", shell.execution_count - 1)
        code = compile(f"\n{source}", name, "exec")
        shell.user_ns["gradlab_watch"] = watching = watch_for(options)
        with suppress(Enough), watching:
            exec(code, shell.user_global_ns, shell.user_ns)
        if options.strict and has_failed(watching):
            raise RuntimeError("gradlab has findings, or saw no model, and --strict is on. See the summary.")

    gradlab.__doc__ = parser.format_help()
    shell.register_magic_function(gradlab, "cell")
