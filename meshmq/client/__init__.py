"""The asyncio client. Its public names are exported by `meshmq`."""
