import asyncio
import json
import logging
import lzma
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from meshmq_node.tools.local import LocalMesh, LocalNode
from tests.support import command_line
from tests.support.logs import checked_logs
from tests.support.recording import ARCHIVES, state_dump
from tests.support.recording.scenario import ROUNDS, Scenario
from tests.support.recording.survey import deliveries, messages_in, survey
from tests.support.releases import Release
from tests.support.waiting import eventually


async def record(name: str, scratch: Path) -> Path:
    release, made = Release(name, scratch / "release"), scratch / "made"
    made.mkdir()

    async def run(*words: object, **options: object) -> bytes:
        ended = await command_line.run(*words, environment=release.environment, **options)
        assert ended.status == 0, ended.stderr
        return ended.stdout

    async with LocalMesh(scratch / "mesh") as mesh:
        scenario = Scenario(mesh, release.environment)
        node = scenario.node
        with checked_logs(mesh):
            await scenario.play()
            live = await survey(node)
            await run("backup", made / "backup", "--url", node.http_url)
            await node.kill()
            await scenario.close()
            shutil.copytree(node.data, made / "data")
            state = await run(made / "data", program=(sys.executable, "-P", state_dump.__file__))
            (made / "state.msgpack").write_bytes(state)

            opened = {"data": await _opened(node)}
            node.wipe()
            await run("restore", made / "backup", "--data", node.data)
            opened["backup"] = await _opened(node)
            assert all(messages_in(each["shown"]) == messages_in(live) for each in opened.values())
            (made / "survey.json").write_text(json.dumps(opened))
    return _pack(made, ARCHIVES / f"{name}.tar.xz")


async def _opened(node: LocalNode) -> dict:
    """Survey the node once the clients of its last run are gone, and its rules run again."""

    async def settled() -> object:
        found = await survey(node)
        for tenant in found["tenants"].values():
            assert not any(queue["in_flight"] for queue in tenant["queues"].values())
            assert all(rule["state"] != "waiting" for rule in tenant["rules"].values())
        return found

    await node.start()
    shown = await eventually(settled)
    delivered = {tenant: await deliveries(node, tenant) for tenant in ROUNDS}
    await node.kill()
    return {"shown": shown, "delivered": delivered}


def _pack(folder: Path, target: Path) -> Path:
    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    with tarfile.open(target, "w:xz", preset=9 | lzma.PRESET_EXTREME) as archive:
        for path in sorted(folder.iterdir()):
            archive.add(path, path.name, filter=anonymous)
    return target


if __name__ == "__main__":
    logging.getLogger("meshmq").setLevel(logging.ERROR)  # Nodes are killed under their clients.
    with tempfile.TemporaryDirectory() as folder:
        written = asyncio.run(record(sys.argv[1], Path(folder)))
    print(f"Wrote {written} ({written.stat().st_size:,} bytes).")
