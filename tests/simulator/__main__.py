"""python -m tests.simulator --seeds 10000, or --seed N to replay one and print its trace."""

import argparse
import os
import sys
import time
from collections import Counter
from multiprocessing import Pool

from tests.simulator.coverage import COMMAND_KINDS, label, never_applied
from tests.simulator.faults import KINDS
from tests.simulator.runner import WORKLOADS, run_seed

SEEDS_FOR_EVERY_KIND = 200  # Fewer may miss a rare kind of command by chance.


def summarise(seed):
    run = run_seed(seed)
    return seed, run.counts, run.error and repr(run.error)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulator", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--only", choices=WORKLOADS, help="skip the seeds that lack this")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--seed", type=int, help="replay this seed")
    options = parser.parse_args()
    if options.seed is not None:
        run = run_seed(options.seed)
        print(*run.trace, f"digest: {run.digest}", sep="\n")
        return run.error is not None
    seeds = range(options.first, options.first + options.seeds)
    seeds = list(filter(WORKLOADS[options.only], seeds) if options.only else seeds)
    counts, failed, fewest, started = Counter(), 0, None, time.monotonic()
    with Pool(options.jobs) as pool:
        for done, (seed, more, error) in enumerate(pool.imap_unordered(summarise, seeds, 10), 1):
            counts += more
            fewest = min(more["messages accepted"], fewest or sys.maxsize)
            if error:
                failed += 1
                print(f"seed {seed}: {error}", flush=True)
            if done % 100 == 0:
                print(f"{done} seeds in {time.monotonic() - started:.0f} s", file=sys.stderr)
    return report(counts, fewest or 0, len(seeds), failed, is_whole=not options.only)


def report(counts, fewest, seeds, failed, *, is_whole=True):
    """Print the totals, and return whether the run has failed."""
    listed = [*KINDS, *map(label, COMMAND_KINDS)]
    for kind in [*listed, *sorted(set(counts) - set(listed))]:
        print(f"{counts[kind]:>12,}  {kind}")
    print(f"{fewest:>12,}  messages accepted in the run that had fewest")
    if missing := never_applied(counts):
        print(f"never applied: {', '.join(missing)}")
    print(f"{seeds - failed} passed, {failed} failed")
    return failed > 0 or (is_whole and bool(missing) and seeds >= SEEDS_FOR_EVERY_KIND)


if __name__ == "__main__":
    sys.exit(main())
