"""What every stand-in for a client's socket has in common."""


class UnlimitedSocket:
    """A socket that never backs up, never runs out of memory, and never makes its handler wait."""

    peer, source, certificate_name = "memory", "memory", ""
    unwritten_bytes, has_memory, held_bytes = 0, True, 0

    def hold_output(self, size):
        self.held_bytes += size
        assert self.held_bytes >= 0

    def acknowledge_input(self):
        pass

    def defer(self):
        self.handler.resume()

    def pause(self):
        pass

    def hold(self, is_held):
        pass
