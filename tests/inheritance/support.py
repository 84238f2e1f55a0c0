"""Runs a guarded script, and looks into its worker."""

from tests.support import run_script

MAIN = """
if __name__ == "__main__":
    import safevec
    from tests.envs import Echo
    from tests.processes import kill_and_wait

    with safevec.SafeVectorEnv([Echo], spares=0) as envs:
        {before}
        for _ in range(2):
            print(*envs.call("run", lambda: {probe}))
            kill_and_wait(envs.pids[0])
        envs.reset()
"""


def in_two_workers(folder, top_level, probe, before="pass"):
    """Return what ``probe`` gives in a worker and in its successor, and the script's stderr."""
    done = run_script(folder, top_level + MAIN.format(probe=probe, before=before))
    return done.stdout.splitlines(), done.stderr
