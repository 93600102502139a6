"""The `gradlab` command."""

import argparse
import importlib
import inspect
import json
import os
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from gradlab import examples
from gradlab.backend import Config
from gradlab.check import check
from gradlab.compare.api import compare
from gradlab.diff import diff, onnx
from gradlab.frameworks.native import Native
from gradlab.report import Report, text
from gradlab.report.atomic import require_writable, write_atomically
from gradlab.report.file import to_bytes
from gradlab.report.report import load
from gradlab.watch.script import TAKE_A_VALUE, add_options, run_program, watch_for

CLEAN, FAULT, ERROR = 0, 1, 2
PACKAGE = Path(__file__).parent
EXPORTS: dict[str, Callable[[Report], bytes]] = {
    "save": to_bytes,
    "html": lambda report: report.to_html().encode(),
    "markdown": lambda report: report.to_markdown().encode(),
}


def run() -> NoReturn:
    if sys.argv[1:2] == ["run"]:  # its output belongs to the program
        sys.exit(main())
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # not every console has ✓ and ✖
    status = main()
    sys.stdout.flush()
    os.dup2(2, 1)  # the user's code may still print as Python exits
    sys.exit(status)


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    argv, program = _split_run(sys.argv[1:] if argv is None else argv)
    args, args_for_jupyter = parser.parse_known_args(argv)
    if args_for_jupyter and not args.lab:
        parser.error(f"unrecognized arguments: {' '.join(args_for_jupyter)}")
    args.for_jupyter = args_for_jupyter
    if args.command is _run:  # errors of the user's program are shown unchanged
        return _run(args, program, parser.error)
    try:
        return args.command(args)
    except BrokenPipeError:  # as in `gradlab view FILE | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    except Exception as error:
        if not isinstance(error, ValueError | TypeError | OSError | RuntimeError | MemoryError):
            traceback.print_exc()
        print(f"gradlab: {error}", file=sys.stderr)
        if args.json:
            print(json.dumps({"ok": False, "error": str(error)}))
    return ERROR


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("gradlab", description="Find the layer where a model goes wrong.")
    parser.set_defaults(lab=False, json=False)
    parser.add_argument("--version", action="version", version=f"gradlab {Native().version}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Callable[..., int], about: str, epilog: str) -> Callable[..., Any]:
        sub = commands.add_parser(name, help=about, description=about, epilog=epilog, allow_abbrev=False)
        sub.set_defaults(command=action, lab=action is _lab)
        if action not in (_lab, _run):
            output = sub.add_argument_group("output").add_argument
            output("--json", action="store_true", help="print the report as JSON, and nothing else")
            output("--save", metavar="FILE", help="write a report file")
            output("--html", metavar="FILE", help="write a self-contained page")
            output("--markdown", metavar="FILE", help="write a summary for a bug report")
        return sub.add_argument

    add = command("lab", _lab, "open the tour in JupyterLab", "Other options go to JupyterLab.")
    add("--dir", help="the folder to copy the notebooks to; files that are there already are kept")

    add = command("view", _view, "show a saved report", "With --lab, other options go to JupyterLab.")
    add("file")
    add("--lab", action="store_true", help="open it in the Lab")

    epilog = "Exit status: the program's own, or 1 if it was stopped or --strict applies."
    add = command("run", _run, "run a training script unedited, and watch it", epilog)
    add("script", nargs="?", help="as for python; what follows it are the script's own arguments")
    add("-m", dest="module", metavar="MODULE", help="run a module instead, as python -m does")
    add_options(add)

    statuses = "Exit status: 0 clean; 1 a fault, or nothing could be judged; 2 could not compare."
    add = command("compare", _compare, "compare a model under two configurations", statuses)
    add("source", help="module:function, file.py:function, or the name of an example")
    add("--on", metavar="CONFIG", help="such as cuda/float16 (default: the best device, the model's dtype)")
    add("--against", metavar="CONFIG", help="the reference, or a recording of it (default: cpu/float64)")
    add("--autocast", metavar="DTYPE", help="run under PyTorch's autocast")
    add("--tf32", action=argparse.BooleanOptionalAction, help="let float32 products use TF32")
    add("--loss-scale", type=float, metavar="N", help="multiply the loss before backward")
    add("--include", action="append", metavar="PATTERN", help="judge only these layers; repeatable")
    add("--exclude", action="append", metavar="PATTERN", help="leave these layers out; repeatable")
    add("--accept", action="append", metavar="LAYER:CAUSE", help="a known finding; repeatable")
    add(
        "--seed",
        type=int,
        metavar="N",
        help="seeds dropout, and the random gradients that are used without a loss (default: 0)",
    )

    about = "find leaks, missing gradients and mistakes in the loss"
    add = command("check", _check, about, statuses.replace("compare", "check"))
    add("source", help="module:function, file.py:function, or the name of an example")
    add("--causal", action=argparse.BooleanOptionalAction, help="no output may depend on a later position")
    add("--batch-axis", type=int, metavar="N", help="the input's axis of samples (default: 0)")
    add(
        "--time-axis",
        type=int,
        metavar="N",
        help="the input's axis of positions (default: next to the batch axis)",
    )
    add("--on", metavar="DEVICE", help="such as cpu or cuda (default: the best device)")
    add("--accept", action="append", metavar="LAYER:CAUSE", help="a known finding; repeatable")
    add("--seed", type=int, metavar="N", help="seeds the replaced values and random gradients (default: 0)")

    add = command("diff", _diff, "find where two recorded runs differ", statuses)
    add(
        "file",
        metavar="TESTED",
        help="a recording, an .onnx graph, or a dump (a file, or a folder of .npy files)",
    )
    add("reference", metavar="REFERENCE", help="the same, for the reference run")
    add(
        "--name",
        action="append",
        default=[],
        metavar="LAYER=TWIN",
        help="match a tested layer with a reference layer; repeatable",
    )
    return parser


def _split_run(argv: list[str]) -> tuple[list[str], list[str]]:
    """Split the command line into gradlab's arguments and those of the program that `gradlab run` starts."""
    position = 1
    while argv[:1] == ["run"] and position < len(argv) and argv[position].startswith("-"):
        if argv[position] == "-m":
            position += 1
            break
        position += 2 if argv[position] in TAKE_A_VALUE else 1
    return (argv[: position + 1], argv[position + 1 :]) if argv[:1] == ["run"] else (argv, [])


def _run(args: argparse.Namespace, arguments: list[str], fail: Callable[[str], NoReturn]) -> int:
    if not (args.script or args.module):
        fail("name a script or a module, as in `gradlab run train.py` or `gradlab run -m train`")
    if args.script and not Path(args.script).exists():
        fail(f"there is no file {args.script}")
    try:
        watching = watch_for(args)
    except (ValueError, OSError) as error:
        fail(str(error))
    return run_program(watching, args.script, args.module, arguments, args.strict)


def _diff(args: argparse.Namespace) -> int:
    exports = _exports(args)
    if wrong := [pair for pair in args.name if "=" not in pair]:
        raise ValueError(f"Cannot read --name {wrong[0]}. Write it as TESTED_LAYER=REFERENCE_LAYER.")
    return _conclude(
        diff(args.file, args.reference, names=dict(pair.split("=", 1) for pair in args.name)),
        exports,
        args.json,
    )


def _compare(args: argparse.Namespace) -> int:
    exports = _exports(args)
    with _prints_to_stderr():
        arguments = {"progress": sys.stderr.isatty(), **_arguments(args.source, compare)}
        arguments |= _given(args, "on", "against", "include", "exclude", "accept", "seed")
        _refuse_overwriting(exports, [arguments.get("against")])  # the function may name a recording
        if mixed := _given(args, "autocast", "tf32", "loss_scale"):
            arguments["on"] = replace(Config.parse(arguments.get("on") or "float32"), **mixed)
        report = compare(**arguments)
    return _conclude(report, exports, args.json)


def _check(args: argparse.Namespace) -> int:
    exports = _exports(args)
    with _prints_to_stderr():
        options = _given(args, "causal", "batch_axis", "time_axis", "on", "accept", "seed")
        report = check(**_arguments(args.source, check) | options)
    return _conclude(report, exports, args.json)


def _conclude(report: Report, exports: dict[str, Path], as_json: bool) -> int:
    return _deliver(report, exports, as_json) or (CLEAN if report.ok else FAULT)


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _exports(args: argparse.Namespace) -> dict[str, Path]:
    """The files to write, checked before any long work."""
    paths = {kind: require_writable(path) for kind, path in _given(args, *EXPORTS).items()}
    module = getattr(args, "source", "").rpartition(":")[0]
    source = module if module.endswith(".py") else f"{module.replace('.', '/')}.py"
    _refuse_overwriting(paths, [source, *(vars(args).get(name) for name in ("file", "reference", "against"))])
    return paths


def _refuse_overwriting(exports: dict[str, Path], inputs: list[Any]) -> None:
    taken = [Path(name).expanduser() for name in inputs if isinstance(name, str | os.PathLike)]
    taken += [file for path in taken if path.is_dir() for file in path.rglob("*.npy")]
    taken += [file for path in taken if onnx.is_graph(path) for file in onnx.weight_files(path)]
    for option, path in exports.items():
        for other in taken:
            if path.resolve() == other.resolve() or (
                path.exists() and other.exists() and path.samefile(other)
            ):
                raise ValueError(
                    f"{path} is named twice, and --{option} would overwrite it. Give each output its "
                    "own name."
                )
        taken.append(path)


def _deliver(report: Report, exports: dict[str, Path], as_json: bool) -> int:
    status = CLEAN
    for kind, path in exports.items():
        try:
            write_atomically(path, EXPORTS[kind](report))
        except (OSError, ValueError) as error:  # the report is still worth printing
            print(f"gradlab: {error}", file=sys.stderr)
            status = ERROR
    print(report.to_json() if as_json else text.for_terminal(report), flush=True)
    return status


@contextmanager
def _prints_to_stderr() -> Iterator[None]:
    """Redirect stdout to stderr, also for C code and child processes, so that stdout holds only the
    report.
    """
    stdout = sys.stdout
    stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _arguments(source: str, tool: Callable[..., Report]) -> dict[str, Any]:
    """Build the arguments of `compare` or `check` from the user's function or from an example."""
    made = examples.load(source) if source in examples.names() else _call(source)
    if isinstance(made, examples.Example):
        own = (made.check or {}) if tool is check else {"reference_model": made.reference_model}
        return {name: getattr(made, name) for name in ("model", "inputs", "on", "loss", "target")} | own
    if isinstance(made, tuple | list) and len(made) == 2:
        return {"model": made[0], "inputs": made[1]}
    if not isinstance(made, Mapping):
        raise TypeError(
            f"{source} returned a {type(made).__name__}. "
            f"Return (model, inputs), a dict of gl.{tool.__name__}'s arguments, or a gl.examples.Example."
        )
    try:
        inspect.signature(tool).bind(**made)
    except TypeError as error:
        names = ", ".join(inspect.signature(tool).parameters)
        raise TypeError(
            f"The dict from {source} does not fit gl.{tool.__name__} ({error}). It takes {names}."
        ) from None
    return dict(made)


def _call(source: str) -> Any:
    where, _, name = source.rpartition(":")
    name = name.removesuffix("()")
    if not where or not name.isidentifier():
        raise ValueError(
            f"Cannot read {source!r}. Write module:function or path/to/file.py:function, "
            f"or name an example: {', '.join(examples.names())}."
        )
    module = _import(where)
    if not callable(function := getattr(module, name, None)):
        own = [
            key
            for key, var in vars(module).items()
            if inspect.isfunction(var) and var.__module__ == module.__name__
        ]
        raise ValueError(f"{where} has no function {name!r}. It defines: {', '.join(own) or 'none'}.")
    with _users_code(f"Calling {source}"):
        return function()


def _import(where: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    sys.argv[1:] = []  # a training script may parse them as it is imported
    if not where.endswith(".py"):
        with _users_code(f"Importing {where}"):
            return importlib.import_module(where)
    path = Path(where).expanduser().resolve()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {where}.")
    sys.path.insert(0, str(path.parent))
    spec = spec_from_file_location(f"{path.stem}_" if path.stem in sys.modules else path.stem, path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    with _users_code(f"Importing {where}"):
        spec.loader.exec_module(module)
    return module


@contextmanager
def _users_code(doing: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # the user's exit status must not be mistaken for a verdict
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename != __file__ and "importlib" not in frame.filename]
        sys.stderr.writelines(traceback.format_list(own))
        raise ValueError(f"{doing} raised {type(error).__name__}: {error}") from None


def _view(args: argparse.Namespace) -> int:
    report = load(args.file)
    status = _deliver(report, _exports(args), args.json)
    if args.lab:
        _require_jupyterlab()
        from nbformat import v4, write

        code = f"import gradlab as gl\n\ngl.Lab(gl.load({str(Path(args.file).expanduser().resolve())!r}))"
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        # Not removed afterwards: the user may have added to it.
        notebook = Path(tempfile.mkdtemp(prefix="gradlab-")) / "report.ipynb"
        write(v4.new_notebook(cells=[v4.new_code_cell(code)], metadata={"kernelspec": kernel}), notebook)
        _open(notebook, args.for_jupyter)
    return status


def _lab(args: argparse.Namespace) -> int:
    _require_jupyterlab()
    installed = (PACKAGE / "notebooks").is_dir()
    shipped = folder = (PACKAGE if installed else PACKAGE.parent) / "notebooks"
    if installed or args.dir:
        folder = Path(args.dir or "gradlab-notebooks").expanduser().resolve()
        for file in [*shipped.glob("*.ipynb"), *shipped.glob("recordings/*")]:
            if not (copy := folder / file.relative_to(shipped)).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
    _open(folder / "tour.ipynb", args.for_jupyter)
    return CLEAN


def _require_jupyterlab() -> None:
    if missing := [
        name for name in ("jupyterlab", "ipywidgets", "anywidget", "plotly") if not find_spec(name)
    ]:
        raise RuntimeError(f"The Lab needs more packages. Run `pip install {' '.join(missing)}`.")


def _open(notebook: Path, options: list[str]) -> None:
    from jupyterlab.labapp import LabApp

    print(f"Opening {notebook}. Press Shift+Enter there to run each cell.", file=sys.stderr)
    start = [f"--ServerApp.root_dir={notebook.parent}", f"--LabApp.default_url=/lab/tree/{notebook.name}"]
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0 and "--allow-root" not in options
    LabApp.launch_instance([*start, *options, *["--allow-root"] * as_root])
