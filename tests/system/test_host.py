import math

import pytest

from safevec._system.host import available_memory, cgroup_quota


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000"}, math.inf),
        ({"cpu.max": "150000 100000"}, 1.5),
        ({"job/cpu.max": "200000 100000", "job/step/cpu.max": "400000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        ({"cpu/slurm/cpu.cfs_quota_us": "200000", "cpu/slurm/cpu.cfs_period_us": "100000"}, 2),
    ],
)
def test_the_tightest_cgroup_quota_counts(tmp_path, files, expected):
    for name, text in {**files, "membership": "5:memory:/other\n4:cpu,cpuacct:/slurm/job\n0::/job/step"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_quota(str(tmp_path), str(tmp_path / "membership")) == expected


def test_a_memory_limit_above_our_cgroup_counts(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "memory.max").write_text("1000")
    (tmp_path / "membership").write_text("0::/job/step")
    assert available_memory(str(tmp_path), str(tmp_path / "membership")) == 1000
