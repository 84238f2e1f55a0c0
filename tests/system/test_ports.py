import socket

import pytest

from safevec import SafeVecError, SafeVectorEnv, env_context
from safevec._system.ports import lease_ports
from tests.envs import Counter, Fault
from tests.processes import kill_and_wait


def ports_of(envs):
    return envs.call("run", lambda: env_context().ports)


def with_port(*faults):
    return lambda: (env_context().port, Counter(*faults))[1]


def test_a_bound_or_leased_port_is_passed_over(either_system):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        port = taken.getsockname()[1]
        first, lease = lease_ports(1024, port, 1)
        with lease:
            second, other = lease_ports(1024, port, 1)
            other.close()
    assert len({port, first, second}) == 3


def test_packed_neighbours_do_not_get_each_others_old_ports():
    first, lease = lease_ports(22000, 22000, 2)  # so that they must look further than their own places
    with lease, SafeVectorEnv([with_port()] * 2, base_port=first, n_workers=1, spares=0) as envs:
        before = ports_of(envs)
        kill_and_wait(envs.pids[0])
        assert len({*before, *ports_of(envs)}) == 4


def test_two_runs_never_share_a_port_though_nothing_is_bound_yet(either_system):
    with (
        SafeVectorEnv([with_port()] * 2, base_port=21000, ports_per_env=3) as one,
        SafeVectorEnv([with_port()] * 3, base_port=21001, ports_per_env=3, n_workers=1) as other,
    ):
        leases = ports_of(one) + ports_of(other)
    assert all(lease == (lease[0], lease[0] + 1, lease[0] + 2) for lease in leases)
    assert len({port for lease in leases for port in lease}) == 15


def test_each_crash_brings_a_new_port_even_a_crash_in_the_build():
    with SafeVectorEnv([with_port(Fault("abort", "build", envs=(0,)))], base_port=22000) as envs:
        seen = []
        for _ in range(3):
            seen += ports_of(envs)[0]
            kill_and_wait(envs.pids[0])
        (context,) = envs.call("run", lambda: (env_context().base_port, env_context().worker_id, env_context().port))
        history = [(report.old_ports[0], report.new_ports[0]) for report in envs.crashes]
    assert history == [(22000, 22001), (22001, 22002), (22002, 22003), (22003, 22004)]
    assert seen == [22001, 22002, 22003]
    assert context == (22000, 4, 22004)


def test_running_out_of_ports_is_a_clear_error():
    with pytest.raises(SafeVecError, match=r"no free port left.*Lower base_port"):
        SafeVectorEnv([with_port()] * 3, base_port=65534, n_workers=1)


def test_outside_a_worker_each_context_has_a_port_of_its_own():
    assert (env_context().index, env_context().restarts, env_context().seed) == (0, 0, None)
    assert env_context().port != env_context().port
