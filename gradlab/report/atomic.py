"""Write a file whole, or not at all."""

import os
import secrets
import stat
from collections.abc import Callable
from pathlib import Path

StrPath = str | os.PathLike[str]


def require_writable(path: StrPath) -> Path:
    path = Path(path).expanduser()
    if path.exists() and not path.is_file():
        raise OSError(f"Cannot write {path}: it is a folder or a device. Give the name of a file.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}. Create it first.")
    return path


def write_atomically(path: StrPath, data: bytes) -> Path:
    """Write `data` to `path`, and return the path. If that fails, an earlier file there is left as it was."""
    return replace_atomically(path, lambda draft: draft.write_bytes(data))


def replace_atomically(path: StrPath, write: Callable[[Path], object]) -> Path:
    """The same, for a function that writes the file."""
    path = require_writable(path)
    target = path.resolve()  # a link stays a link
    draft = target.with_name(f".gradlab-{secrets.token_hex(8)}.tmp")
    try:
        draft.touch(exist_ok=False)
        mode = (target if target.exists() else draft).stat().st_mode
        write(draft)
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.chmod(stat.S_IMODE(mode))
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error  # name the user's file
    finally:
        if draft.exists():
            draft.unlink()
    return path
