"""Compares MeshMQ with RabbitMQ on random sequences. It starts each broker that is given no URL.

It makes and deletes queues and exchanges named `diff.*`, and publishes to the `amq.*` exchanges.
"""

import argparse
import contextlib
import sys
import time

from meshmq.testing import running_site
from tests.differential.comparison import LENGTH, Comparison
from tests.differential.generator import THEMES
from tests.differential.rabbitmq import running_rabbitmq


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    parser.add_argument("--seeds", type=int, default=200, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--stride", type=int, default=1, help=f"{len(THEMES)} keeps to one theme")
    parser.add_argument("--length", type=int, default=LENGTH, help="random steps for each seed")
    parser.add_argument("--patience", type=float, default=5.0, help="seconds to wait to agree")
    parser.add_argument("--no-shrink", action="store_true", help="print sequences as they ran")
    parser.add_argument("--rabbitmq", metavar="URL")
    parser.add_argument("--meshmq", metavar="URL", help="may be a second RabbitMQ, as a control")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        theirs = options.rabbitmq or stack.enter_context(running_rabbitmq())
        ours = options.meshmq or f"amqp://{stack.enter_context(running_site()).amqp}"
        comparison = stack.enter_context(Comparison(theirs, ours, options.patience))
        failed, started = 0, time.monotonic()
        for count in range(options.seeds):
            seed = options.first + count * options.stride
            if found := comparison.run_seed(seed, options.length):
                failed += 1
                shown = found if options.no_shrink else comparison.shrink(found)
                print(f"Seed {seed}. {shown}\n", flush=True)
    for outcome, count in sorted(comparison.counts.items()):
        print(f"{count:>9,}  {outcome}")
    print(f"{failed} of {options.seeds} seeds differed, in {time.monotonic() - started:.0f} s.")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())
