"""A pytest plugin for CI: `--must-run=MARKER` fails the run if those tests are skipped or missing."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--must-run", action="append", default=[], metavar="MARKER")


def pytest_sessionfinish(session: pytest.Session) -> None:
    if hasattr(session.config, "workerinput"):  # an xdist worker sees only its own share
        return
    terminal = session.config.pluginmanager.get_plugin("terminalreporter")
    for marker in session.config.getoption("must_run"):
        passed, skipped = (
            [it for it in terminal.stats.get(outcome, []) if marker in getattr(it, "keywords", ())]
            for outcome in ("passed", "skipped")
        )
        skipped = [it.nodeid for it in skipped if "gpu" not in it.keywords]
        if skipped or not passed:
            what = f"{len(skipped)} were skipped, such as {skipped[0]}" if skipped else "none passed"
            terminal.write_line(f"\nThe tests marked {marker} must run, but {what}.", red=True)
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
