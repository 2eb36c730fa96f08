"""A secret in a file of definitions is never guessed at, however the file reaches the site."""

import pytest

from tests.support.command_line import run
from tests.support.rest import post

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_a_password_that_is_not_ascii_needs_a_file_in_utf8(us, tmp_path):
    node, path = us.nodes[0], "/api/v1/definitions?dry_run=true"
    guessed = "users:\n  ann: {password: café au lait}\n"
    refused = await post(node, path, guessed.encode("cp1252"))
    assert refused.error == (400, "invalid-definitions")
    assert "never guessed" in refused.json["message"] and "caf" not in refused.body.decode()
    (file := tmp_path / "site.yaml").write_text(guessed, "cp1252")
    ended = await run("apply", file, "--dry-run", "--url", node.http_url)
    assert ended.status == 1 and "line 2: users.ann.password: The file is not" in ended.stderr

    assert (await post(node, path, guessed.encode())).status == 200
    plain = "users:\n  ann: {password: plain words, description: café}\n"
    assert (await post(node, path, plain.encode("cp1252"))).status == 200
