import ast

import pytest

import safevec
from tests.support import ROOT, run_python

ORDER = [
    *("stored", "_errors", "_public", "_system", "_options", "_transport", "_worker", "_inheritance", "_backends"),
    *("_reports", "_supervisor", "_vector", "_tasks", "_adapters", "_cli"),
]
FOLDERS = [layer for layer in ORDER if (ROOT / "safevec" / layer).is_dir()]
FORBIDDEN = {
    **{layer: {"torch", "stable_baselines3"} for layer in ORDER[: ORDER.index("_adapters")]},
    "_system": {"gymnasium", "numpy", "torch", "stable_baselines3"},
    "_worker": {"stable_baselines3"},
}


def imports_of(layer):
    for path in (ROOT / "safevec" / layer).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield path.name, node.module


def test_every_folder_has_its_place():
    assert {path.parent.name for path in (ROOT / "safevec").glob("*/*.py")} == set(FOLDERS)


@pytest.mark.parametrize("layer", FOLDERS[:-1])
def test_imports_point_down(layer):
    found = list(imports_of(layer))
    assert found
    for file, module in found:
        package, _, inner = module.partition(".")
        assert package not in FORBIDDEN.get(layer, ()), (file, module)
        if package == "safevec":
            assert inner.partition(".")[0] in ORDER[: ORDER.index(layer) + 1], (file, module)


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
