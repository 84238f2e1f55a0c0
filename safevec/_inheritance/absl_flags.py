"""The values of absl's flags."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from safevec._inheritance.registry import parcel
from safevec._inheritance.settings import Setting
from safevec._system.imports import when_imported
from safevec._worker.registry import Parcel
from safevec.stored import _stored


def absl_settings() -> Iterator[Setting]:
    flags = sys.modules.get("absl.flags")
    if flags is None or not flags.FLAGS.is_parsed():
        return
    own = [
        each
        for module, some in flags.FLAGS.flags_by_module_dict().items()
        if not module.startswith("absl.")
        for each in some
    ]
    values = {
        each.name: (parcel(each.value, f"the flag --{each.name}", "Pass the factory plain data."), each.present)
        for each in own
        if each.name in flags.FLAGS and flags.FLAGS[each.name] is each
    }
    yield partial(when_imported, "absl.flags", partial(_set_flags, values))


@_stored
def _set_flags(values: dict[str, tuple[Parcel, int]], flags: Any) -> None:
    """The script's flags are never defined in a worker, and a module's only later. A definition yields to these."""

    class Carried(flags.Flag):  # type: ignore[misc]
        """Its value is unpickled when it is read, since that may import the learner."""

        waiting: Parcel | None = None

        @property
        def value(self) -> Any:
            if self.waiting is not None:
                self.value = self.waiting.open()
            return self._value

        @value.setter
        def value(self, value: Any) -> None:
            self._value, self.waiting = value, None

    for name, (value, present) in values.items():
        carried = Carried(
            flags.ArgumentParser(), None, name, None, "", allow_override=True, allow_using_method_names=True
        )
        carried.waiting, carried.present, carried.using_default_value = value, present, False
        flags.FLAGS[name] = carried
    flags.FLAGS.mark_as_parsed()
