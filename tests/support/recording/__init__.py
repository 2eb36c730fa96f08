"""Records a data folder and a backup of a release, with what that release found in them.

    python -m tests.support.recording VERSION

This writes tests/data/releases/VERSION.tar.xz, which test_released_data.py reads. Record a release
when it is made, since state_dump.py uses its internal names: add its commit to releases.py, and its
new features to scenario.py. Never record a release again to make a test pass: its users' files stay
as they are.

| In the archive  | Is                                                                      |
|-----------------|-------------------------------------------------------------------------|
| `data/`         | The folder of a lone node that was killed while it had clients.         |
| `backup`        | A backup from just before that.                                         |
| `state.msgpack` | The state that the release loaded from it: see state_dump.py.              |
| `survey.json`   | What its API showed once it had opened each of the two: see survey.py.  |
"""

from pathlib import Path

ARCHIVES = Path(__file__).parents[2] / "data" / "releases"
