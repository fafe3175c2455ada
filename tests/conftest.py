import gc
import os

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOOPBACK_IP="127.0.0.1")
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", RAY_USAGE_STATS_ENABLED="0")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="disabled")
for name in ("FP8SYNC_SECRET", "FP8SYNC_INSECURE", "FP8SYNC_HOST"):
    os.environ.pop(name, None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in ("stack", "gpu"):
            item.add_marker(item.path.parent.name)


def pytest_collection_finish():
    """Keep imported modules out of garbage collections: walking them can outlast some tests' short timeouts."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A test of the real libraries that is skipped has shown nothing."""
    report = yield
    if report.skipped and item.get_closest_marker("stack"):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr}"
    return report
