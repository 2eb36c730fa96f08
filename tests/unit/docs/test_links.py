"""Links and paths in the Markdown files lead somewhere, and the index lists every page."""

import os
import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.paths import ROOT

INDEX = ROOT / "docs" / "README.md"

CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
CODE_SPAN = re.compile(r"(`+)(.+?)\1", re.DOTALL)
LINK_TARGET = re.compile(r"\]\(([^)\s]+)[^)]*\)")
HEADING = re.compile(r"^#+ (.+)", re.MULTILINE)
# Code is split into whole words, so that no part of a URL or a glob is taken for a path.
WORD = re.compile(r"[^\s`'\"(),;=]+")
RELATIVE_PATH = re.compile(r"\w[\w.-]*(/[\w.-]+)*/?")
# What marks a path as a file or a folder, since `mesh/policy` might be a route or a topic.
PATH_ENDINGS = ("/", ".py", ".js", ".c", ".md", ".json", ".yaml", ".toml")
# Under these folders, a path counts whatever its ending.
TOP_FOLDERS = ("benchmarks", "consensus", "deploy", "docs", "examples", "node", "tests")


def is_generated(folder):
    tools = folder.startswith(".") and folder not in (".ci", ".github")
    return tools or folder in ("build", "dist", "node_modules", "__pycache__", "venv")


def walk_project():
    for parent, folders, files in os.walk(ROOT):
        folders[:] = [folder for folder in folders if not is_generated(folder)]
        yield from (Path(parent, name) for name in (*folders, *files))


PATHS = sorted(walk_project())
PAGES = [path for path in PATHS if path.suffix == ".md"]
FOLDER_NAMES = {path.name for path in PATHS if path.is_dir()}
# A page may shorten a path from the left, as in `queues/dispatch.py` under a heading for its layer.
PATH_TAILS = {
    "/".join(parts[start:])
    for parts in (path.relative_to(ROOT).parts for path in PATHS)
    for start in range(len(parts))
}

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def links(text):
    """The targets of the relative links and images, outside code."""
    prose = CODE_SPAN.sub("code", CODE_BLOCK.sub("", text))
    return [target for target in LINK_TARGET.findall(prose) if not urlsplit(target).scheme]


def anchors(text):
    """The anchors that GitHub gives the headings. It numbers those that repeat."""
    counts = Counter(
        re.sub(r"[^\w -]", "", LINK_TARGET.sub("", heading).strip().lower()).replace(" ", "-")
        for heading in HEADING.findall(CODE_BLOCK.sub("", text))
    )
    return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


@cache
def read(page):
    return page.read_text("utf-8")


def linked_file(page, target):
    path = unquote(urlsplit(target).path)
    return (page.parent / path).resolve() if path else page


def resolves(page, target):
    file, anchor = linked_file(page, target), urlsplit(target).fragment
    if not file.exists():
        return False
    return not anchor or file.suffix != ".md" or anchor in anchors(read(file))


def words_in_code(text):
    spans = [span for _, span in CODE_SPAN.findall(CODE_BLOCK.sub("", text))]
    return WORD.findall(" ".join([*CODE_BLOCK.findall(text), *spans]))


def is_missing(word):
    """Whether the word names a file, a folder or a test module of the project that is not there."""
    word = word.partition("::")[0].rstrip(".:")
    if re.fullmatch(r"(tests|benchmarks)(\.\w+)+", word):
        module = word.replace(".", "/")
        return module not in PATH_TAILS and f"{module}.py" not in PATH_TAILS
    if re.fullmatch(r"test_\w+\.py", word):
        return word not in PATH_TAILS
    if not RELATIVE_PATH.fullmatch(word) or "/" not in word:
        return False
    first = word.partition("/")[0]
    is_ours = first in TOP_FOLDERS or (first in FOLDER_NAMES and word.endswith(PATH_ENDINGS))
    return (is_ours or word.endswith(".py")) and word.rstrip("/") not in PATH_TAILS


@every_page
def test_relative_links_and_their_anchors_resolve(page):
    assert [target for target in links(read(page)) if not resolves(page, target)] == []


@every_page
def test_named_source_and_test_paths_exist(page):
    assert [word for word in words_in_code(read(page)) if is_missing(word)] == []


def test_the_tests_that_the_page_on_faults_cites_exist():
    cited = re.findall(r"`((?:\w+/)*test_\w+)`", read(ROOT / "docs" / "faults.md"))
    assert cited
    assert [name for name in cited if f"{name}.py" not in PATH_TAILS] == []


def test_the_index_lists_every_page_in_one_group():
    groups = read(INDEX).partition("## Learning")[2]
    listed = Counter(linked_file(INDEX, target) for target in links(groups))
    pages = [page for page in PAGES if page.parent in (ROOT, INDEX.parent)]
    pages = [page for page in pages if page.name != "README.md"]
    assert pages
    assert [page.name for page in pages if listed[page.resolve()] != 1] == []


def test_broken_links_and_paths_are_noticed():
    text = """
    [a](README.md#learning) [b](README.md#gone) [c](gone.md) [d](https://example.com/gone.md)
    `[e](in-code.md)` `tests/conftest.py` `tests/gone` `gone/gone.py` `orders/uk/1`
    ```
    python -m tests.gone tests/unit/test_gone.py::test_one
    ```
    """
    broken = [target for target in links(text) if not resolves(INDEX, target)]
    assert broken == ["README.md#gone", "gone.md"]
    assert {word for word in words_in_code(text) if is_missing(word)} == {
        "tests/gone",
        "gone/gone.py",
        "tests.gone",
        "tests/unit/test_gone.py::test_one",
    }
