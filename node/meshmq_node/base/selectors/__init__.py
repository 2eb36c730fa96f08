"""Message selectors in JMS syntax, as docs/selectors.md describes them. Start with `selector.py`.

They do no I/O, and give the same answer on every node and every version of Python.
"""

from meshmq_node.base.selectors.selector import Selector, compile_selector

__all__ = ["Selector", "compile_selector"]
