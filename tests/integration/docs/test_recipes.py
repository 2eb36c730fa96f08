"""Each recipe works as it is printed, and prints what the page shows."""

import shutil

import pytest

from tests.support.walkthrough import Reader, sections_of

MQTT_RECIPE = "Connect an MQTT device"


@pytest.mark.slow
async def test_the_recipes_one_after_another(tmp_path):
    sections = sections_of("recipes.md")
    del sections[MQTT_RECIPE]  # The next test runs it.
    async with Reader(tmp_path) as reader:
        await reader.follow("".join(sections.values()))
        assert reader.busy_terminals == []


@pytest.mark.system
async def test_the_mqtt_recipe(tmp_path):
    assert shutil.which("mosquitto_pub"), "this test needs the package mosquitto-clients"
    sections = sections_of("recipes.md")
    async with Reader(tmp_path) as reader:
        await reader.follow(sections[""] + sections[MQTT_RECIPE])
