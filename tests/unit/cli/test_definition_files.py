"""Joining the files of `meshmq apply`, and finding the file and line of a fault."""

import pytest

from meshmq.errors import MeshMQError
from meshmq_node.admin.definitions import file_errors
from meshmq_node.cli.maintenance import definition_files


@pytest.fixture
def join(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def join(*texts, tenant="default"):
        names = "abc"[: len(texts)]
        for name, text in zip(names, texts, strict=True):
            (tmp_path / name).write_text(text)
        files = [definition_files.read(name, None) for name in names]
        return definition_files.Joined(files, tenant)

    return join


def test_files_of_any_syntax_are_joined_and_may_repeat_an_object_exactly(join):
    joined = join(
        "queues: {p: , q: {max_messages: 1}}\nlinks:",
        "[queues.q]\nmax_messages = 1\n[replay_log]",
        '{"queues": {"p": {}}, "users": {}}',
    )
    queues = {"p": {}, "q": {"max_messages": 1}}
    assert joined.document == {"queues": queues, "links": {}, "replay_log": {}, "users": {}}


def test_a_file_with_no_tenants_joins_the_tenant_of_the_url(join):
    joined = join(
        "tenants: {shop: {queues: {p: {}}}, new: }", "policy: {}\nqueues:\n  q: {}", tenant="shop"
    )
    tenants = {"shop": {"queues": {"p": {}, "q": {}}}, "new": {}}
    assert joined.document == {"tenants": tenants, "policy": {}}
    for key, place in (
        ("tenants shop queues q max_bytes", "b, line 3"),
        ("tenants shop queues p", "a, line 1"),
        ("policy export", "b, line 1"),
        ("", "a, b"),
    ):
        problem = file_errors.invalid_at(tuple(key.split()), "Wrong.").problem
        assert joined.locate(problem).message.startswith(f"{place}: ")


@pytest.mark.parametrize(
    ("first", "second", "key"),
    [
        ("queues: {q: {max_messages: 1}}", "queues: {q: {}}", "queues.q"),
        ("tenants: {default: {queues: {q: {max_messages: 1}}}}", "queues: {q: }", "queues.q"),
        ("policy: {compress: true}", "policy: {export: []}", "policy"),
        ("users: {u: {password: one-271828}}", "users: {u: {password: two-271828}}", "users.u"),
    ],
)
def test_an_object_with_other_settings_in_another_file_is_refused(join, first, second, key):
    with pytest.raises(MeshMQError) as caught:
        join(first, f"\n{second}")
    assert str(caught.value).startswith(f"b, line 2: {key}: It is also in a, line 1, with other")
    assert "271828" not in str(caught.value)


def test_the_limit_on_size_is_for_all_the_files_together(join):
    texts = (f'{{"queues": {{"{name}": {{"selector": "{"x" * 2**21}"}}}}}}' for name in "pq")
    with pytest.raises(MeshMQError, match="the limit is 4,194,304"):
        join(*texts)


def test_a_secret_is_read_from_beside_the_file_that_names_it(tmp_path):
    files = []
    for name in "ab":
        (folder := tmp_path / name).mkdir()
        (folder / "secret").write_text(f"of {name}")
        (folder / "users.yaml").write_text(f"users: {{{name}: {{password: {{file: secret}}}}}}")
        files.append(definition_files.read(str(folder / "users.yaml"), None))
    users = definition_files.Joined(files, "default").document["users"]
    assert users == {"a": {"password": "of a"}, "b": {"password": "of b"}}
