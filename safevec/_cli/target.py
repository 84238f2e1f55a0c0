"""The environment that a command names: a Gymnasium id, ``module:factory`` or ``file.py:factory``."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import gymnasium

from safevec._errors import BadValueError
from safevec._worker.drivers.kinds import as_gymnasium


@dataclass(frozen=True)
class Target:
    """A factory. The user's code is imported only where it is called, never in the command's own process."""

    text: str

    def __call__(self, render: bool = False) -> gymnasium.Env:
        """Build the environment. With ``render``, one that is named by its id renders images if it can."""
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())
        source, _, name = self.text.rpartition(":")
        if self.text.endswith(".py"):
            raise BadValueError(f"name the factory in that file too: {self.text}:make_env")
        module = _import(source) if source else None
        if module is not None and (hasattr(module, name) or (name.isidentifier() and name not in gymnasium.registry)):
            return as_gymnasium(_factory(module, source, name)(), self.text)
        return _make(name, render)


def _import(source: str) -> Any:
    if not source.endswith(".py"):
        try:
            return importlib.import_module(source)
        except ModuleNotFoundError as error:
            if not f"{source}.".startswith(f"{error.name}."):
                raise
            raise BadValueError(f"there is no module {source!r} here or installed") from None
    if not os.path.isfile(source):
        raise BadValueError(f"there is no file {source!r}")
    name = os.path.splitext(os.path.basename(source))[0]
    if getattr(sys.modules.get(name), "__file__", None) == os.path.abspath(source):
        return sys.modules[name]
    name = f"_safevec_{name}" if name in sys.modules else name
    sys.path.insert(0, os.path.dirname(os.path.abspath(source)))
    spec = importlib.util.spec_from_file_location(name, os.path.abspath(source))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _factory(module: Any, source: str, name: str) -> Callable[[], Any]:
    if not callable(found := getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise BadValueError(f"{source} has no function or class {name!r}. It has: {', '.join(own) or 'none'}")
    return found


def _make(env_id: str, render: bool) -> gymnasium.Env:
    try:
        env = gymnasium.make(env_id)
        if render and "rgb_array" in env.metadata.get("render_modes", ()):
            env.close()
            with suppress(TypeError):  # It takes no render_mode.
                return gymnasium.make(env_id, render_mode="rgb_array")
            return gymnasium.make(env_id)
        return env
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        raise BadValueError(f"{' '.join(str(error).split())} (An id from a package is written package:Id.)") from None
    except gymnasium.error.Error as error:
        if "Malformed environment ID" not in str(error):
            raise
        raise BadValueError(f"{env_id!r} is not a Gymnasium id, module:factory or file.py:factory") from None
