"""A seeded fault campaign with real processes: python -m tests.campaign --faults 2500 --workers 3

Of ten faults, eight come in a sync, one in a chain of relays, and one in a store.
"""

import argparse
import contextlib
import itertools
import json
import logging
import os
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tests.campaign import relays, store, syncs

KINDS = {"syncs": (syncs, 8), "relays": (relays, 1), "store": (store, 1)}


def trials(seed, names):
    sources = [(module.Trial, module.faults(seed), count) for module, count in map(KINDS.get, names)]
    while True:
        for trial, faults, count in sources:
            yield from ((trial, fault) for fault in itertools.islice(faults, count))


def attempt(trial, fault):
    try:
        with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
            return trial(stack, Path(scratch), fault).run()
    except Exception as error:
        print(fault, traceback.format_exc(), flush=True)
        return f"WRONG {fault}: {error!r}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in (("--faults", 2500), ("--seed", 0), ("--workers", 3)):
        parser.add_argument(option, type=int, default=default)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    chosen = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    logging.disable()
    torch.set_num_threads(1)
    with ThreadPoolExecutor(chosen.workers) as pool:
        planned = itertools.islice(trials(chosen.seed, chosen.kinds), chosen.faults)
        outcomes = Counter(pool.map(lambda each: attempt(*each), planned))
    print(json.dumps(vars(chosen) | {"outcomes": dict(sorted(outcomes.items()))}, indent=2))
