"""Reading a node's `/metrics`."""

from prometheus_client.parser import text_string_to_metric_families


def parse(text):
    return [each for family in text_string_to_metric_families(text) for each in family.samples]


async def scrape(node, headers=None):
    status, text = await node.request("GET", "/metrics", headers=headers)
    assert status == 200, text
    return parse(text)


def value(samples, name, **labels):
    (found,) = (
        each.value
        for each in samples
        if each.name == f"meshmq_{name}" and labels.items() <= each.labels.items()
    )
    return found
