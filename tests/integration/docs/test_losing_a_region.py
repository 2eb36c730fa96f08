"""The steps for failing over and back work as they are printed, and print what the page shows."""

import pytest

from tests.support.walkthrough import Reader, sections_of


@pytest.mark.slow
async def test_adding_a_standby_failing_over_salvaging_and_failing_back(tmp_path):
    async with Reader(tmp_path) as reader:
        await reader.follow("".join(sections_of("losing-a-region.md").values()))
        assert reader.busy_terminals == []
