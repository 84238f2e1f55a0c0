"""One warning for all that the trainer has set and the workers do not see."""

import io
import sys
from collections import Counter
from collections.abc import Collection
from functools import cached_property

from safevec._inheritance.carried.modules import can_inherit
from safevec._inheritance.lost.comparison import SUBCLASSES, Difference, Scope, TrainersValues
from safevec._inheritance.lost.volatile import as_dotted, drawn_names, volatile_names
from safevec._inheritance.source.running_script import scripts_variables
from safevec._inheritance.source.script_analysis import LEARNERS_AND_TOOLS, Effect
from safevec._inheritance.source.syntax import lies_in, package_of
from safevec._inheritance.source.users_modules import own_source
from safevec._inheritance.values import ATTRIBUTES, CACHED, CLOSURE, stands_for_nothing, stored_at

_MOST_SHOWN = 12


class LostSettings:
    """Gathers what workers lack. ``effects`` were read from the script, and workers find the rest.

    They compare ``values`` with their own: all of the ``own`` modules, and the ``patched`` places in installed ones.
    ``meant_to_be_alike`` are the script's variables that environments take from a rerun, apart from per-process ones.
    """

    def __init__(
        self,
        own: Collection[str],
        patched: dict[str, list[str]],
        effects: list[tuple[str, Effect]],
        inherited: Collection[str],
        meant_to_be_alike: Collection[str],
    ) -> None:
        compared = frozenset(name for name in own if not lies_in(name, LEARNERS_AND_TOOLS))
        searching = frozenset(name for name in compared if "__subclasses__" in own_source(name))
        scope = Scope(compared, {name: patched[name] for name in patched.keys() - compared}, searching)
        self.values = TrainersValues.take(scope, scripts_variables())
        self._own = own
        self._inherited = inherited
        self._effects = [(where, each) for where, each in effects if not self._is_inherited(each)]
        self._named = {each.path for _, each in self._effects}
        self._differences: list[Difference] = []
        self._meant_to_be_alike = meant_to_be_alike

    def _is_inherited(self, effect: Effect) -> bool:
        module = _module_of(effect.path)
        return module in self._inherited and can_inherit(module, effect.path, effect.is_call, self._own)

    def _modules_to_inherit(self, effects: list[Effect], differences: list[Difference]) -> list[str]:
        """Return the modules for which ``inherit=`` would help, and has not been given yet."""
        changes = [(_module_of(each.path), each.path, each.is_call) for each in effects]
        of_data = [each for each in differences if not each.name.endswith(SUBCLASSES)]
        changes += [(each.module, each.name.partition("[")[0], False) for each in of_data]
        helped = {module for module, path, is_call in changes if can_inherit(module, path, is_call, self._own)}
        return sorted(helped - {*self._inherited, "__main__"})

    def add(self, differences: list[Difference]) -> None:
        """Add what a worker has found, unless it has been named already or is no setting."""
        volatile = {module: volatile_names(module) for module in {each.module for each in differences}}
        for each in differences:
            holder = each.name.partition("[")[0]  # The script's line may have named the dict that the value is in.
            is_named = each.name in self._named or lies_in(holder, self._named) or self._has_another_name(each)
            path = as_dotted(each.name.removeprefix(f"{each.module}."))
            # A cache may be filled in one process only. If both have an entry, those must agree.
            is_unfilled = stands_for_nothing(each.trainers) or stands_for_nothing(each.workers)
            is_in_a_function = any(part in path for part in (CLOSURE, CACHED, ATTRIBUTES))
            is_cached = is_unfilled and (is_in_a_function or lies_in(path, volatile[each.module].caches))
            is_excused = volatile[each.module].is_from_a_source(path) and not self._is_drawn_anew(each.module, path)
            is_harmless = (is_cached or is_excused) and not _is_file_that_a_worker_would_empty(each)
            if not (is_named or is_harmless):
                self._differences.append(each)
                self._named.add(each.name)

    def _is_drawn_anew(self, module: str, path: str) -> bool:
        """Return whether environments read this random value of the script's. A fork would have the trainer's."""
        return module == "__main__" and lies_in(path, self._meant_to_be_alike) and lies_in(path, self._scripts_draws)

    @cached_property
    def _scripts_draws(self) -> set[str]:
        return drawn_names("__main__")

    def _has_another_name(self, difference: Difference) -> bool:
        """Return whether a library's value has been named already, through a package that imports it."""
        inside = difference.name.removeprefix(difference.module)
        in_that_library = [name for name in self._named if package_of(name) == package_of(difference.module)]
        return difference.module not in self._own and any(name.endswith(inside) for name in in_that_library)

    def take_warning(self) -> str:
        """Return one warning for all that has been added since the last, or "" if there is nothing."""
        effects = self._effects
        differences = self._differences
        self._effects = []
        self._differences = []
        lines = [f"{where}, line {each.line}: `{each.text}` changes an imported module" for where, each in effects]
        lines = list(dict.fromkeys(lines))  # A function that is called twice has its lines twice.
        is_crowded = len(lines) + len(differences) > _MOST_SHOWN
        lines += map(_describe, _variables_in_turn(differences) if is_crowded else differences)
        if not lines:
            return ""
        to_inherit = self._modules_to_inherit([each for _, each in effects], differences)
        advice = _advice(to_inherit, is_in_script=any(each.module == "__main__" for each in differences))
        more = [f"and {len(lines) - _MOST_SHOWN} more"] if len(lines) > _MOST_SHOWN else []
        listed = "\n  ".join([*lines[:_MOST_SHOWN], *more])
        return f"workers do not see these settings of the trainer's:\n  {listed}\n{advice}"


def _variables_in_turn(differences: list[Difference]) -> list[Difference]:
    """Put each variable's first difference before any second one, so that a changed table crowds out no setting."""
    seen: Counter[tuple[str, str]] = Counter()
    turns = {}
    for each in differences:
        expression = each.name.removeprefix(f"{each.module}.")
        variable = each.module, package_of(expression.partition("[")[0])
        turns[each.name] = seen[variable]
        seen[variable] += 1
    return sorted(differences, key=lambda each: turns[each.name])


def _advice(to_inherit: list[str], is_in_script: bool) -> str:
    sentences = ["Make the settings inside the environment's factory."]
    if to_inherit:
        sentences.append(f"Or pass inherit={to_inherit} to copy those modules' plain data to the workers.")
    if is_in_script:
        sentences.append(
            "Code that the script's top level has handed to another module does not see what the main block sets, and "
            "each worker draws its unseeded values anew. The same goes for an entry point such as '__main__:Env'. "
            "Register the class itself, as in entry_point=Env."
        )
    return " ".join([*sentences, "If they need not see any of it, pass rerun_main=False."])


def _module_of(path: str) -> str:
    while "." in path and path not in sys.modules:
        path = path.rpartition(".")[0]
    return path


def _is_file_that_a_worker_would_empty(difference: Difference) -> bool:
    """Return whether the trainer has a file open with ``"w"`` here, and a worker has yet to open its own."""
    module, name, _, workers = difference
    value = stored_at(sys.modules.get(module), name.removeprefix(f"{module}."))
    is_open = type(value) in (io.TextIOWrapper, io.BufferedWriter) and not value.closed
    return is_open and "w" in getattr(value, "mode", "") and stands_for_nothing(workers)


def _describe(difference: Difference) -> str:
    _, name, trainers, workers = difference
    if _is_file_that_a_worker_would_empty(difference):
        return f'`{name}` is an open file only here, and a worker that opens it with "w" empties it; use "a"'
    if isinstance(trainers, int | float) and isinstance(workers, int | float):
        return f"`{name}` is {trainers} here, and {workers} there"
    return f"`{name}` is {trainers} here, and not there" if isinstance(trainers, int | float) else f"`{name}` differs"
