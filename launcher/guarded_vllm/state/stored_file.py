"""A stored file is JSON with a format version. It is written whole or not at all, for its owner alone."""

import json
import math
import os
import tempfile
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from pydantic import TypeAdapter

from guarded_vllm.errors import Warn

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

FORMAT = 1
T = TypeVar("T", bound="DataclassInstance")


class StoredFile(Generic[T]):
    """Trouble with the file is reported through `warn` and never raised, so it cannot keep vLLM down."""

    def __init__(self, path: Path, shape: type[T], warn: Warn, *, read_only: bool = False) -> None:
        self.path = path
        self._shape: type = shape
        self._warn = warn
        self._read_only = read_only

    def load(self) -> T | None:
        try:
            content = json.loads(self.path.read_bytes(), parse_float=_finite, parse_constant=_finite)
            if content["format"] <= FORMAT:
                value: T = _adapter(self._shape).validate_python(content)
                return value
            self._read_only = True
            self._warn(f"{self.path} is from a newer guarded-vllm, so it is neither used nor changed.")
        except FileNotFoundError:
            pass
        except OSError as error:
            self._read_only |= isinstance(error, PermissionError)  # Other errors may pass.
            self._warn(f"Cannot read {self.path}: {error.strerror}.")
        except (ValueError, LookupError, TypeError, RecursionError):
            self._set_aside()
        return None

    def save(self, value: T) -> bool:
        if self._read_only:
            return False
        try:
            _make_folder(self.path.parent)
            _replace(self.path, json.dumps({"format": FORMAT, **asdict(value)}, indent=1))
        except OSError as error:
            self._warn(f"Cannot write to {self.path.parent}: {error.strerror}. Going on without saving.")
            return False
        return True

    def remove(self) -> None:
        if not self._read_only:
            with suppress(OSError):
                self.path.unlink()

    def _set_aside(self) -> None:
        aside = self.path.with_suffix(".damaged")
        if not self._read_only:
            with suppress(OSError):
                self.path.replace(aside)
                self._warn(f"{self.path} is damaged, so it was set aside as {aside.name}.")
                return
        self._warn(f"{self.path} is damaged.")


_adapter = cache(TypeAdapter)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def _give_to_the_owner_of(folder: Path, descriptor: int) -> None:
    """After a command under sudo, the service's own user must still own its files."""
    if os.geteuid() == 0:
        os.fchown(descriptor, folder.stat().st_uid, -1)


def _make_folder(folder: Path) -> None:
    with suppress(FileExistsError):
        folder.mkdir(mode=0o700)
        descriptor = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            _give_to_the_owner_of(folder.parent, descriptor)
        finally:
            os.close(descriptor)


def _replace(path: Path, text: str) -> None:
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".writing-")
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "w") as stream:
            _give_to_the_owner_of(path.parent, descriptor)
            stream.write(text + "\n")
            stream.flush()
            os.fsync(descriptor)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
