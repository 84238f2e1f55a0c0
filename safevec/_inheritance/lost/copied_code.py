"""Warns where the script's code acts otherwise in a worker, because it gets there as a copy.

This file sorts the functions by the way in which they reach a worker. ``searches.py``, ``split_variables.py`` and
``cached_results.py`` read them.
"""

from collections.abc import Collection, Iterator
from types import FunctionType

from safevec._inheritance.carried.registry import EncodedRegistry
from safevec._inheritance.lost.cached_results import warn_of_changed_results
from safevec._inheritance.lost.handed_over import FromTheRerun
from safevec._inheritance.lost.searches import warn_of_searches
from safevec._inheritance.lost.split_variables import CopiedFile
from safevec._inheritance.source.users_modules import parse_file
from safevec._inheritance.values import is_unseeded_generator
from safevec._system.imports import module_of
from safevec._transport.class_copies import variables_copied_with
from safevec._warnings import warn


def warn_of_copied_code(factories: list[FunctionType], registry: EncodedRegistry, rerun: FromTheRerun | None) -> None:
    """Read the functions that go to the workers with the factories, and with Gymnasium's registry."""
    if rerun is None:
        _read_without_a_rerun(factories, [*registry.by_value, *registry.by_name])
    else:
        _read_with_a_rerun(factories, registry, rerun)


def _read_without_a_rerun(factories: list[FunctionType], registered: list[FunctionType]) -> None:
    copied = list(dict.fromkeys([*factories, *registered]))
    warn_of_searches(copied, has_rerun=False)
    for file in _files_of_the_script(copied):
        file.warn_of_split_variables([file.source_of(factories), file.source_of(registered)])
        file.warn_of_split_objects()
        warn_of_changed_results(file.path, file.tree, copied)


def _read_with_a_rerun(factories: list[FunctionType], registry: EncodedRegistry, rerun: FromTheRerun) -> None:
    """A class that is registered by its name is the rerun's own, unless the factories mention it too."""
    copied = list(dict.fromkeys([*factories, *registry.by_value]))
    warn_of_searches(copied, has_rerun=True)
    _warn_of_the_trainers_own([*registry.by_value, *set(registry.by_name).intersection(factories)], rerun.per_process)
    for file in _files_of_the_script(copied):
        of_the_rerun = [*file.source_of(registry.by_name), *rerun.handed_over]
        file.warn_of_split_variables([file.source_of(factories), file.source_of(registry.by_value), of_the_rerun])
        file.warn_of_split_objects()
        warn_of_changed_results(file.path, file.tree, copied)


def _files_of_the_script(copied: list[FunctionType]) -> Iterator[CopiedFile]:
    for path in sorted({each.__code__.co_filename for each in copied if module_of(each) == "__main__"}):
        if (tree := parse_file(path)) is not None:
            yield CopiedFile(path, tree, copied)


def _warn_of_the_trainers_own(registered: list[FunctionType], per_process: Collection[str]) -> None:
    """Warn of copied variables that each of ``SubprocVecEnv``'s workers would make anew, as it registers the class."""
    for name, value in sorted(variables_copied_with(registered).items()):
        if name in per_process or is_unseeded_generator(value):
            warn(
                f"a registered environment uses the script's `{name}`, of which every worker gets the trainer's copy. "
                "So they draw the same numbers from it, or use the same name. Make it in the environment's "
                "constructor, or move the class into a module."
            )
