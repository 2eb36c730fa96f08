"""The folder of a mesh that a command starts for itself."""

import shutil
import tempfile
from pathlib import Path
from typing import Self

from meshmq.errors import MeshMQError, Problem


class Scratch:
    """It is removed on leaving, unless it is kept. An error keeps it, and says where it is."""

    def __init__(self, command: str) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix=f"meshmq-{command}-"))
        self.is_kept = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, MeshMQError):
            remedy = f"{error.problem.remedy} The nodes' logs are in {self.folder}.".lstrip()
            raise MeshMQError(Problem(error.code, error.problem.message, remedy)) from None
        if not self.is_kept:
            shutil.rmtree(self.folder, ignore_errors=True)
