"""Run the examples in a page of the manual.

A Python block that starts with `# name.py` is a file. A console block holds `$` commands and their output.
`python -m tests.docs.examples PAGE...` writes the real output into those pages.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
MODULES = {"python": [], "gradlab": ["-m", "gradlab"], "pytest": ["-m", "pytest"]}


def output_of(command, folder):
    program, *arguments = shlex.split(command)
    settings = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    settings |= {"PYTHONUNBUFFERED": "1", "COLUMNS": "100", "OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"}
    settings |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    done = subprocess.run(
        [sys.executable, *MODULES[program], *arguments],
        cwd=folder,
        env=settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    return done.stdout.replace(f"{folder}{os.sep}", "").strip("\n")


def with_real_output(page, folder):
    def run(block):
        language, text = block.groups()
        if language == "python":
            if name := re.match(r"# (\w+\.py)\n", text):
                (folder / name[1]).write_text(text, encoding="utf-8")
            return block[0]
        commands = re.findall(r"^\$ (.*)", text, re.MULTILINE)
        session = "\n".join(f"$ {command}\n{output_of(command, folder)}" for command in commands)
        return f"```console\n{session}\n```"

    return BLOCK.sub(run, page)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder:
            page = with_real_output(path.read_text(encoding="utf-8"), Path(folder))
        path.write_text(page, encoding="utf-8")
