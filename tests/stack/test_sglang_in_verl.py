"""verl's real workers and SGLang servers. After each update, the engine is held against verl's export."""

import os

import pytest

from tests.support.stack import rl
from tests.support.stack.verl_environment import ON_A_CPU, with_verl

pytestmark = [pytest.mark.sglang, pytest.mark.oldest_sglang]


@pytest.mark.parametrize("mode", ["colocated", pytest.param("separate", marks=pytest.mark.exhaustive)])
def test_the_same_switch_syncs_into_sglang(tmp_path, mode):
    rl.write_model(tmp_path)
    output = with_verl(
        "-m", "tests.support.stack.verl_sglang_run", tmp_path, mode, ahead=[os.environ["PYTHONPATH"]], **ON_A_CPU
    )
    assert "three updates were served" in output
