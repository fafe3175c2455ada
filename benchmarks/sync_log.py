"""Importing this makes each `Bridge.sync` of the process add a line to the file that BENCHMARK_SYNC_LOG names.

A colocated update in verl returns no report, so this is how a benchmark learns what its syncs did.
"""

import json
import os
from collections import Counter
from typing import Any

from fp8sync.bridge import Bridge, SyncReport

_sync = Bridge.sync


def _sync_and_log(bridge: Bridge, **keywords: Any) -> SyncReport:
    report = _sync(bridge, **keywords)
    facts = {"step": report.step, "seconds": report.seconds, "phases": report.phases, "bytes": report.bytes_sent}
    facts |= {"exact": report.exact, "verified": report.verified, "converted": Counter(report.converted.values())}
    with open(os.environ["BENCHMARK_SYNC_LOG"], "a") as log:
        print(json.dumps(facts), file=log)
    return report


Bridge.sync = _sync_and_log
