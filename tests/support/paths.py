"""Where the checkout is, for tests that read its files."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
# As PYTHONPATH, this makes a process run the checkout's plain source, whatever is installed.
SOURCE_PATH = os.pathsep.join(str(ROOT / top) for top in (".", "consensus", "mesh", "node"))
