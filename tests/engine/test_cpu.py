import os
import subprocess
import sys

import psutil
import pytest

from redkiln.engine import open_backend
from redkiln.engine.api.events import ignore_progress
from redkiln.engine.hardware.cpu import cgroup_core_limits, usable_cores
from redkiln.engine.settings import parse_settings


def test_a_quota_on_any_enclosing_group_counts(tmp_path):
    (tmp_path / "user/app").mkdir(parents=True)
    (tmp_path / "user/app/cpu.max").write_text("max 100000\n")
    (tmp_path / "user/cpu.max").write_text("250000 100000\n")
    (tmp_path / "own").write_text("0::/user/app\n")
    assert list(cgroup_core_limits(tmp_path, tmp_path / "own")) == [2]


def test_the_affinity_mask_counts():
    process = psutil.Process()
    allowed = process.cpu_affinity()
    process.cpu_affinity(allowed[:1])
    try:
        assert usable_cores() == 1
    finally:
        process.cpu_affinity(allowed)


@pytest.mark.skipif(sys.platform != "linux", reason="reads GNU OpenMP's report")
@pytest.mark.parametrize(("given", "spins"), [({}, 1000), ({"GOMP_SPINCOUNT": "300000"}, 300000)])
def test_llamacpps_threads_soon_sleep_while_they_wait_unless_told_to_spin(given, spins):
    variables = {key: value for key, value in os.environ.items() if "OMP_" not in key}
    variables |= given | {"OMP_DISPLAY_ENV": "verbose"}
    command = [sys.executable, "-P", "-c", "import redkiln.engine.backends.llamacpp.library"]
    report = subprocess.run(command, env=variables, capture_output=True, text=True).stderr
    assert f"GOMP_SPINCOUNT = '{spins}'" in report


def test_llamacpp_gets_one_thread_pool_for_each_count_and_computes_the_same(tiny_model):
    with open_backend(tiny_model, {"engine": "llamacpp", "gpu": "none", "threads": 1}) as backend:
        first, pools = backend.prefill([1, 2, 3]), dict(backend.model.runner.context.pools)
        for threads in (2, 1):
            backend.adjust(parse_settings({"threads": threads}), ignore_progress)
            backend.reset()
            assert backend.prefill([1, 2, 3]) == pytest.approx(first, abs=1e-4)
        assert set(backend.model.runner.context.pools) == {1, 2} and backend.model.runner.context.pools[1] is pools[1]
    assert not backend.model.runner.context.pools
