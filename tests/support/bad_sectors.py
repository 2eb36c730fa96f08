"""Makes part of a file unreadable to a node that was started `with_faulty_disk`."""

import json
import os
import tempfile
from pathlib import Path


def spoil(node, path: Path, offset: int, *, times: int | None = None) -> None:
    """Reads of this byte fail with EIO, so many times or always. Any earlier fault ends.

    The fault follows the file if it is renamed, and a new file of the same name is readable.
    """
    pin = Path(tempfile.mkdtemp(dir=node.data.parent), "pin")
    os.link(path, pin)  # So that no later file gets its inode.
    sector = {"pin": str(pin), "offset": offset, "times": times}
    draft = pin.with_name("draft")
    draft.write_text(json.dumps(sector))
    draft.replace(node.data.with_suffix(".sector"))
