"""An asyncio protocol that reads all that another node has sent, in each turn of the event loop.

By itself asyncio reads at most 256 KiB in a turn. A busy node has too few turns to keep up at that
rate, and the log's entries would wait for seconds behind a flood of direct messages.
"""

import asyncio
import mmap

# Every connection reads into this buffer, and copies its data out at once. Only the pages that are
# touched take memory.
_BUFFER = memoryview(mmap.mmap(-1, 4 * 2**20, mmap.MAP_PRIVATE))


class LargeReads(asyncio.BufferedProtocol, asyncio.Protocol):
    def get_buffer(self, sizehint: int) -> memoryview:
        return _BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(_BUFFER[:nbytes]))
