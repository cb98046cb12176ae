"""What every reader and writer guarantees: a limit on size, and no half-written file."""

import contextlib
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

MAX_BYTES = 2**31
"""The most that a file, or what it unpacks to, may take."""

MAX_DEPTH = 32
"""The most levels of structs, cells or links that may lead to an array."""

PathLike = str | os.PathLike[str]


def check_size(path: PathLike, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"{path} holds {size / 2**30:.1f} GiB, more than the limit of {MAX_BYTES / 2**30:g} GiB. To stream "
            'states, save them as .npy and pass np.load(path, mmap_mode="r") to design or evaluate'
        )


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"its structs, cells or links nest more than the limit of {MAX_DEPTH} levels")


def check_zip(path: PathLike) -> None:
    with zipfile.ZipFile(path) as archive:
        check_size(path, sum(member.file_size for member in archive.infolist()))


def open_npz(path: PathLike) -> Any:
    """Open an archive of arrays that fits the limit. Pickled objects are refused when they are read."""
    check_zip(path)
    return np.load(path, allow_pickle=False)


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if os.path.exists(path):
        if not os.path.isfile(path):
            raise OSError(f"cannot write {path}: it is a pipe, a device or a folder, and not a file")
        # Renaming needs only the folder's permission, and the superuser passes every check of access.
        if not (target.stat().st_mode & 0o222 and os.access(target, os.W_OK)):
            raise PermissionError(f"cannot write {path}: it is read-only")
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with open(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
