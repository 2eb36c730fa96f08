"""The programs in the docs run as they are printed."""

import meshmq
from tests.support.admin import put_queue, queue_reaches, start_site
from tests.support.doc_examples import run_first_example
from tests.support.load import drain


async def test_the_publisher_written_from_the_protocol_and_the_first_client_example(mesh):
    (node,) = (await start_site(mesh, 1)).nodes
    await put_queue(node, "raw", "a/b")
    await put_queue(node, "orders", "orders/>")
    publisher = await run_first_example("protocol.md", "5550", str(node.port))
    await publisher.communicate()
    assert [message.body for message in await drain(node.url, "raw")] == [b"hello"]
    client = await run_first_example("client.md", "meshmq://localhost", node.url)
    try:
        assert (await client.stdout.readline()).endswith(b" 1\n")
        assert await client.stdout.readline() == b"orders/uk/1 b'...'\n"
        await queue_reaches(node, "orders", depth=0)
    finally:
        client.kill()
        await client.communicate()


async def test_the_worker_that_makes_invoices_in_transactions(mesh):
    (node,) = (await start_site(mesh, 1)).nodes
    for name in "orders", "invoices":
        await put_queue(node, name, f"{name}/>")
    async with meshmq.connect(node.url) as client:
        await client.publish("orders/uk/1", {"total": 5})
    worker = await run_first_example("transactions.md", "meshmq://localhost", node.url)
    try:
        await queue_reaches(node, "orders", depth=0)
    finally:
        worker.kill()
        await worker.communicate()
    assert [each.json() for each in await drain(node.url, "invoices")] == [{"due": 5}]
