import gc
import os

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOOPBACK_IP="127.0.0.1")
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", RAY_USAGE_STATS_ENABLED="0")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="disabled", SGLANG_HOST_IP="127.0.0.1")
for name in ("FP8SYNC_SECRET", "FP8SYNC_INSECURE", "FP8SYNC_HOST"):
    os.environ.pop(name, None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# The files of tests/core that start no other program, or few.
QUICK = """
buckets casts checkpoint_folders compute_dtype conversions cuda_ipc_choices delta early_digest export_description feeds
grid kernels planner replicas rewrites self_check stage stored_folders stream transposed
""".split()  # noqa: SIM905


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in ("stack", "gpu"):
            item.add_marker(item.path.parent.name)
        elif item.path.stem.removeprefix("test_") in QUICK:
            item.add_marker("quick")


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
