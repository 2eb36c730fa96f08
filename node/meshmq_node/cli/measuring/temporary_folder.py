"""The temporary folder of a mesh that the demo or the drill starts for itself."""

import shutil
import tempfile
from pathlib import Path
from typing import Self

from meshmq.errors import MeshMQError, Problem


class TemporaryFolder:
    """A folder that is removed on exit, unless `is_kept` is set or a MeshMQError points to it."""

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
