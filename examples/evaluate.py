"""Evaluates a trained policy on a fixed list of tasks, of which one always crashes and one hangs.

Each result is written as it comes. Kill the script at any moment and start it again: it does only what is left.
"""

import faulthandler
import json
import os
import time
from pathlib import Path

import gymnasium
from tqdm import tqdm

import safevec

TASKS = [{"seed": 100 + number, "gravity": 8.0 + number / 10} for number in range(40)]
MODEL = Path("evaluation/model.zip")
RESULTS = Path("evaluation/results.jsonl")


class Simulator(gymnasium.Wrapper):
    """A CartPole whose gravity is an option of its reset. Like a real simulator, it fails on some scenes."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=200))

    def reset(self, *, seed=None, options=None):
        if seed == 107:
            faulthandler._sigsegv()
        if seed == 131:
            time.sleep(3600)
        self.unwrapped.gravity = options["gravity"]
        return self.env.reset(seed=seed)


def play(env, model, task):
    """Run one task in a worker. It is a success if the pole is still up at the time limit."""
    observation, _ = env.reset(seed=task["seed"], options={"gravity": task["gravity"]})
    terminated = truncated = False
    while not (terminated or truncated):
        action, _ = model.predict(observation, deterministic=True)
        observation, _, terminated, truncated, _ = env.step(action)
    return {"success": not terminated}


def trained_model():
    import torch
    from stable_baselines3 import PPO

    torch.set_num_threads(1)  # More would only slow a network this small.
    if not MODEL.exists():
        model = PPO("MlpPolicy", "CartPole-v1", n_steps=512, learning_rate=1e-3, seed=0, device="cpu").learn(8000)
        model.save(MODEL.with_name("unfinished.zip"))
        os.replace(MODEL.with_name("unfinished.zip"), MODEL)
    return PPO.load(MODEL, device="cpu")


def finished_so_far():
    """Return the results by their task's seed. A kill may have cut the last line short, and that one is dropped."""
    lines = RESULTS.read_text().split("\n")[:-1] if RESULTS.exists() else []
    if RESULTS.exists():
        os.truncate(RESULTS, RESULTS.read_bytes().rfind(b"\n") + 1)
    return {result["seed"]: result for result in map(json.loads, lines)}


def main():
    RESULTS.parent.mkdir(exist_ok=True)
    results = finished_so_far()
    left = [task for task in TASKS if task["seed"] not in results]
    print(f"{len(results)} tasks are done already, and {len(left)} are left.", flush=True)
    pool = safevec.EpisodePool(Simulator, trained_model(), n_workers=2, step_timeout=3, max_consecutive_restarts=1)
    with pool, RESULTS.open("a") as file:
        outcomes = pool.as_completed(play, left, errors="return")
        for index, outcome in tqdm(outcomes, initial=len(results), total=len(TASKS)):
            if isinstance(outcome, safevec.TaskFailure):
                outcome = {"success": False, "failure": str(outcome)}
            result = {**left[index], **outcome}
            results[result["seed"]] = result
            print(json.dumps(result), file=file, flush=True)
    print(f"Success rate: {sum(result['success'] for result in results.values()) / len(TASKS):.0%}")
    for seed, result in sorted(results.items()):
        if "failure" in result:
            print(f"Seed {seed} failed: {result['failure']}")


if __name__ == "__main__":
    main()
