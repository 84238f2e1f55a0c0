"""Runs one contender in a process of its own. It reads a number of seconds, runs so long, and reports its steps."""

import json
import os
import sys
import time

from benchmarks import contender, learners, multi_agent, ordinary_cases, own_pace, resuming

CONTENDERS = {}
for module in (contender, multi_agent, ordinary_cases, own_pace, resuming):
    CONTENDERS.update(module.CONTENDERS)


def serve(name, work, count):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Libraries print banners.
    work, _, learner = work.partition("+")
    run = CONTENDERS[name](work, int(count), learners.LEARNERS[learner])
    for line in sys.stdin:
        cpu = time.process_time()
        steps, elapsed = run(float(line))
        print(json.dumps([steps, elapsed, time.process_time() - cpu]), file=answers)


if __name__ == "__main__":
    serve(*sys.argv[1:])
