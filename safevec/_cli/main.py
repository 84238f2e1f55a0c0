"""The command line. Each command imports its own code, so that ``--help`` is instant."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

import safevec
from safevec._errors import SafeVecError

_ENV_HELP = "a Gymnasium id, module:factory or file.py:factory"


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, not {text!r}")
    return int(text)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number of 0 or more, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="safevec", description=safevec.__doc__)
    parser.add_argument("--version", action="version", version=f"safevec {safevec.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    doctor = commands.add_parser("doctor", help="check this installation, an environment, or a script that crashes")
    doctor.add_argument("env", nargs="?", metavar="ENV", help=_ENV_HELP)
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")
    doctor.add_argument(
        "--timeout", type=_positive, default=120, help="how many seconds each check may take (default: 120)"
    )
    doctor.add_argument(
        "--script", nargs=argparse.REMAINDER, help="run a script, with its arguments, and explain a fatal signal"
    )

    bench = commands.add_parser("bench", help="time an environment under several settings, and print the fastest")
    bench.add_argument("env", metavar="ENV", help=_ENV_HELP)
    bench.add_argument("--n-envs", type=_positive, default=8, help="how many copies to run (default: 8)")
    bench.add_argument("--rounds", type=_positive, default=5, help="how often each setting is timed (default: 5)")

    demo = commands.add_parser("demo", help="train PPO on CartPole while workers segfault")
    demo.add_argument("--steps", type=_positive, default=60_000, help="how long to train (default: 60000)")
    demo.add_argument("--seed", type=_positive, default=1, help="the seed of the run (default: 1)")
    demo.add_argument("--no-faults", action="store_true", help="leave the segfaults out")

    run = commands.add_parser(
        "run",
        help="run a training script, and start it again when it crashes",
        description="Runs a script, and starts it again when a fault such as a segfault kills it, or the system does "
        "for lack of memory. With RunCheckpoint in the script, training goes on where it was. An exception, Ctrl-C and "
        "SIGTERM end it.",
    )
    run.add_argument(
        "--max-restarts", type=_count, default=100, metavar="N", help="give up after so many restarts (default: 100)"
    )
    run.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS", help="the script and its arguments")

    crashes = commands.add_parser("crashes", help="summarise a crash log by cause")
    crashes.add_argument("log", metavar="LOG", help="a file that crash_log= has written")

    reproduce = commands.add_parser(
        "reproduce",
        help="make a recorded fault happen again",
        description="Builds the environment of a file from recordings=, and plays it up to the fault. Exits with 1 if "
        "that comes again, and with 0 if not. The file holds pickled code: open only files that you trust.",
    )
    reproduce.add_argument("file", metavar="FILE", help="a file that recordings= has written")
    reproduce.add_argument("--in-process", action="store_true", help="run it in this process, for gdb and pdb")
    reproduce.add_argument("--video", metavar="FILE", help="save the last five seconds, such as crash.mp4")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 if all is well, 1 if something was found broken, and 2 if the command was mistaken."""
    arguments = _parser().parse_args(argv)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return import_module(f"safevec._cli.{arguments.command}").run(arguments)
    except SafeVecError as error:
        print(f"safevec: {error}", file=sys.stderr)
        return 1 if hasattr(error, "report") else 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The output was piped into `head`, say.
        sys.stdout = None
        return 0
