"""Compares MeshMQ with RabbitMQ on random sequences. It starts each broker that is given no URL.

It makes and deletes queues and exchanges named `diff.*`, and publishes to the `amq.*` exchanges.
"""

import argparse
import contextlib
import sys
import time

from meshmq.testing import running_site
from tests.differential.comparison import LENGTH, Comparison
from tests.differential.generator import THEMES, theme_of
from tests.differential.planted import PLANTED
from tests.differential.rabbitmq import running_rabbitmq


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    parser.add_argument("--seeds", type=int, default=200, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--stride", type=int, default=1, help=f"{len(THEMES)} keeps to one theme")
    parser.add_argument("--length", type=int, default=LENGTH, help="random steps for each seed")
    parser.add_argument("--patience", type=float, default=5.0, help="seconds to wait to agree")
    parser.add_argument("--planted", action="store_true", help="look for each false difference")
    parser.add_argument("--rabbitmq", metavar="URL")
    parser.add_argument("--meshmq", metavar="URL", help="may be a second RabbitMQ, as a control")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        theirs = options.rabbitmq or stack.enter_context(running_rabbitmq())
        ours = options.meshmq or f"amqp://{stack.enter_context(running_site()).amqp}"
        comparison = stack.enter_context(Comparison(theirs, ours, options.patience))
        seeds = range(options.first, options.first + options.seeds * options.stride, options.stride)
        if options.planted:
            return find_planted(comparison, seeds)
        return compare(comparison, seeds, options.length)


def compare(comparison, seeds, length):
    failed, started = 0, time.monotonic()
    for seed in seeds:
        if found := comparison.run_seed(seed, length):
            failed += 1
            print(f"Seed {seed}. {comparison.shrink(found)}\n", flush=True)
    for outcome, count in sorted(comparison.counts.items()):
        print(f"{count:>9,}  {outcome}")
    print(f"{failed} of {len(seeds)} seeds differed, in {time.monotonic() - started:.0f} s.")
    return failed > 0


def find_planted(comparison, seeds):
    missed, comparison.patience_s = 0, 0.5
    for title, (theme, comparison.tamper) in PLANTED.items():
        of_theme = (each for each in seeds if theme_of(each) == theme)
        seed = next(filter(comparison.run_seed, of_theme), None)
        missed += seed is None
        print(f"{title}: {'MISSED' if seed is None else f'found by seed {seed}'}", flush=True)
    return missed > 0


if __name__ == "__main__":
    sys.exit(main())
