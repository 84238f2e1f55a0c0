"""Interleaved rounds, medians and spread, and the cost of a whole process tree."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from rich.console import Console
from rich.table import Table

ROOT = Path(__file__).resolve().parent.parent
PEERS_PYTHON = ROOT / ".venv-peers" / "bin" / "python"
PEERS = ("EnvPool", "EnvPool, asynchronous", "PufferLib")
BEFORE = " @ baseline"  # ends the label of a contender that runs another commit's safevec
console = Console(width=150)
_baseline = []  # the folder of that commit, if there is one


def add_baseline_option(parser):
    parser.add_argument("--baseline", metavar="COMMIT", help="run that commit's safevec too, in the same rounds")


@contextlib.contextmanager
def baseline(commit):
    with tempfile.TemporaryDirectory() as folder:
        if commit is not None:
            archive = subprocess.run(["git", "archive", commit, "safevec"], cwd=ROOT, capture_output=True, check=True)
            subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
            subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
            _baseline.append(folder)
        yield
        _baseline.clear()


def with_baseline(entries, name_of=lambda entry: entry):
    """A second label for each entry that is safevec's."""
    ours = {label + BEFORE: entry for label, entry in entries.items() if name_of(entry).lower().startswith("safe")}
    return {**entries, **(ours if _baseline else {})}


def print_against_baseline(title, figures):
    """``figures`` has a speed for each label."""
    pairs = {label: ratio(own, figures[label + BEFORE]) for label, own in figures.items() if label + BEFORE in figures}
    if pairs:
        print_table(title, ["", "speed / baseline's"], [[label, shown(own, ".2f")] for label, own in pairs.items()])


def summary(values):
    """The median, and the quartiles as its spread."""
    low, median, high = statistics.quantiles(values, n=4, method="inclusive") if len(values) > 1 else values * 3
    return {"median": median, "low": low, "high": high, "values": values}


def shown(figure, form=",.0f"):
    return f"{figure['median']:{form}} ({figure['low']:{form}}-{figure['high']:{form}})"


def ratio(ours, theirs):
    """Round by round, so that a slow minute of the machine cancels out."""
    return summary([one / other for one, other in zip(ours["values"], theirs["values"], strict=True)])


def interleaved(measures, rounds):
    """Run each measure once a round, starting one further along each time. Gives all results by name."""
    names = list(measures)
    results = {name: [] for name in measures}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            results[name].append(measures[name]())
    return results


def print_table(title, header, rows):
    table = Table(*header, title=title, title_justify="left")
    for row in rows:
        table.add_row(*map(str, row))
    console.print(table)


def family(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def total_of(read, processes):
    """Add up a figure of each process that is still there. A simulator may start a new one at each reset."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += read(process)
    return total


def pss_megabytes(processes):
    return total_of(lambda process: process.memory_full_info().pss, processes) / 1e6


def child_environ(label=""):
    path = [*(_baseline if label.endswith(BEFORE) else ()), str(ROOT)]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path), "PYTHONWARNINGS": "ignore"}


class Contender:
    """A running ``benchmarks.serve``. It is frozen between its turns, since some libraries spin when idle."""

    def __init__(self, label, name, work, count):
        self._folder = tempfile.TemporaryDirectory()
        self._errors = open(Path(self._folder.name) / "stderr", "w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [PEERS_PYTHON if name in PEERS else sys.executable, "-m", "benchmarks.serve", name, work, str(count)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            cwd=self._folder.name,
            env={**child_environ(label), "OMP_NUM_THREADS": "1"},
        )
        self._family = []

    def warm_up(self):
        self._ask(0.3)
        self._family = family(self._process.pid)
        self._each(psutil.Process.suspend)

    def measure(self, seconds):
        self._each(psutil.Process.resume)
        self._ask(0.05)
        before = self._cpu_seconds()
        steps, elapsed, parent_cpu = self._ask(seconds)
        cpu = self._cpu_seconds() - before
        self._each(psutil.Process.suspend)
        return {"steps_per_s": steps / elapsed, "cpu_us": 1e6 * cpu / steps, "parent_us": 1e6 * parent_cpu / steps}

    def megabytes(self):
        return pss_megabytes(self._family)

    def close(self):
        with contextlib.suppress(psutil.Error):
            self._family = family(self._process.pid)
        self._each(psutil.Process.kill)
        self._process.communicate()
        self._errors.close()
        self._folder.cleanup()

    def _ask(self, seconds):
        with contextlib.suppress(BrokenPipeError):
            print(seconds, file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            self._errors.seek(0)
            said = self._errors.read().strip().rpartition("\n")[2]
            raise RuntimeError(said or f"{self._process.args[3:]} ended with code {self._process.wait()}")
        return json.loads(line)

    def _cpu_seconds(self):
        return total_of(lambda process: sum(process.cpu_times()[:2]), self._family)

    def _each(self, action):
        for process in self._family:
            with contextlib.suppress(psutil.Error):
                action(process)


def race(entries, rounds, seconds):
    """``entries`` maps a label to (contender, work, count). Gives each label's figures."""
    with contextlib.ExitStack() as stack:
        running = {}
        for label, entry in with_baseline(entries, lambda entry: entry[0]).items():
            contender = Contender(label, *entry)
            stack.callback(contender.close)
            try:
                contender.warm_up()
                running[label] = contender
            except RuntimeError as error:
                console.print(f"{label} is left out: {error}", markup=False)
        results = interleaved({label: lambda c=each: c.measure(seconds) for label, each in running.items()}, rounds)
        return {
            label: {
                **{key: summary([turn[key] for turn in turns]) for key in turns[0]},
                "megabytes": running[label].megabytes(),
            }
            for label, turns in results.items()
        }
