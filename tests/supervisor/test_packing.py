import pytest

from safevec._supervisor.packing import best_workers, partition


@pytest.mark.parametrize(
    ("envs", "cores", "workers"),
    [
        (64, 16, 15),
        (1024, 16, 15),
        (16, 16, 16),
        (17, 16, 9),
        (32, 16, 16),
        (8, 2, 2),
        (3, 2, 2),
        (64, 4, 4),
        (9, 1, 1),
    ],
)
def test_auto_leaves_the_trainer_a_core_where_that_costs_little(envs, cores, workers):
    assert best_workers(envs, cores, shared_with_trainer=True) == workers


def test_at_most_one_worker_has_half_the_work_of_another():
    for cores in range(1, 65):
        for envs in range(cores, 300):
            loads = list(map(len, partition(envs, best_workers(envs, cores, shared_with_trainer=True))))
            assert sum(loads) == envs and len(loads) <= cores and sum(2 * load <= max(loads) for load in loads) <= 1
