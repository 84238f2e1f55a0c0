"""Imports point down the layers, and never run in a circle."""

import ast
import graphlib

import pytest

import safevec
from tests.support import ROOT, run_python

LAYERS = [
    *("stored", "_errors", "_warnings", "_public", "_system", "_options", "_transport", "_inheritance", "_worker"),
    *("_backends", "_reports", "_supervisor", "_replay", "_sharing", "_vector", "_pool", "_worker_main"),
    *("_adapters", "_training", "_cli"),
]
# A worker must start quickly, so nothing that it runs may import a learner.
FORBIDDEN = {layer: {"torch", "stable_baselines3"} for layer in LAYERS[: LAYERS.index("_adapters")]}
FORBIDDEN["_system"] |= {"gymnasium", "numpy"}


def modules_of(package):
    """Return the file of each module in a package, however deep it lies."""
    files = (ROOT / package).rglob("*.py")
    return {".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file for file in files}


def imports_in(file, modules, only_at_top=False):
    """Yield the name of every module that a file imports, at its top or inside a function."""
    tree = ast.parse(file.read_text("utf-8"))
    for node in tree.body if only_at_top else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in modules else node.module


MODULES = modules_of("safevec")
INNER = {name: file for name, file in MODULES.items() if name not in ("safevec", "safevec.__main__")}


def layer_of(module):
    return module.split(".")[1]


def test_every_module_belongs_to_a_layer():
    assert set(map(layer_of, INNER)) == set(LAYERS)
    assert "safevec._worker.drivers.agents" in INNER


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_imports_point_down(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    for module in [name for name in INNER if layer_of(name) == layer]:
        for imported in imports_in(MODULES[module], MODULES, only_at_top=True):
            assert imported.split(".")[0] not in FORBIDDEN.get(layer, ()), (module, imported)
        for imported in imports_in(MODULES[module], MODULES):
            if imported in INNER:
                assert layer_of(imported) in allowed, (module, imported)


@pytest.mark.parametrize("package", ["safevec", "benchmarks"])
def test_no_files_import_each_other_in_a_circle(package):
    modules = modules_of(package)
    # The package's own file loads each public name when it is first used.
    graph = {name: set(imports_in(file, modules)) for name, file in modules.items() if name != package}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= graph.keys()


def test_only_the_sb3_names_load_torch(tmp_path):
    code = (
        "import sys; from safevec import SafeVectorEnv, EpisodePool, env_context, CrashReport, CrashLoopError; "
        "print({'torch', 'stable_baselines3'} & set(sys.modules))"
    )
    assert run_python(tmp_path, "-c", code).stdout.strip() == "set()"


def test_every_public_name_loads_and_no_other():
    assert [getattr(safevec, name).__name__ for name in safevec.__all__] == safevec.__all__
    with pytest.raises(AttributeError, match="SafeVec"):
        safevec.SafeVec  # noqa: B018
