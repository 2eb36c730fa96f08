"""Fixtures that the console's tests share."""

import pytest_asyncio

from tests.support.browser import chromium


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser
