"""A protocol that takes all that another node has sent, in each turn of the event loop.

asyncio reads 256 KiB at most. A busy node's turns are too few to keep up at that rate, and the
log's entries would wait for seconds behind a flood of direct messages.
"""

import asyncio
import mmap

# Every connection reads into it, and copies out at once. Only what is touched takes memory.
_BUFFER = memoryview(mmap.mmap(-1, 4 * 2**20, mmap.MAP_PRIVATE))


class LargeReads(asyncio.BufferedProtocol, asyncio.Protocol):
    def get_buffer(self, sizehint: int) -> memoryview:
        return _BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(_BUFFER[:nbytes]))
