"""Tests that packages import only lower layers, and that the import graph is acyclic."""

import ast
import graphlib
import pathlib

ROOT = pathlib.Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "dae_jax").rglob("*.py")
}
# Each package may import only the packages that precede it in this list.
PACKAGE_ORDER = [
    "errors", "config", "model", "data", "tables", "io", "datasets", "preprocessing", "signals",
    "backend", "training", "presets", "tasks", "trained_model", "serialization", "jobs",
    "reporting", "pipeline", "estimators", "cli", "__main__",
]  # fmt: skip
# The notebooks import these reporting modules from the top level.
TOP_LEVEL_MODULES = {"plots": "reporting", "denoising_plots": "reporting"}
FORBIDDEN_IMPORTS = {"model": {"config"}, "training": {"config"}}


def list_imports(module):
    """Yields the `dae_jax` modules that `module` imports with `from … import` statements.

    Imports inside functions and `TYPE_CHECKING` blocks are included.
    """
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module in MODULES:
            submodules = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in submodules)


def get_package(module):
    name = module.partition(".")[2].partition(".")[0]
    return TOP_LEVEL_MODULES.get(name, name)


def test_packages_import_only_lower_packages():
    for module in MODULES.keys() - {"dae_jax"}:
        package = get_package(module)
        allowed_packages = set(PACKAGE_ORDER[: PACKAGE_ORDER.index(package) + 1])
        imported_packages = set(map(get_package, list_imports(module)))
        assert imported_packages <= allowed_packages - FORBIDDEN_IMPORTS.get(package, set()), module


def test_modules_have_no_import_cycle():
    sorter = graphlib.TopologicalSorter({module: set(list_imports(module)) for module in MODULES})
    assert set(sorter.static_order()) == MODULES.keys()


def test_test_directories_mirror_the_package():
    for directory in {path.parent for path in (ROOT / "tests").rglob("test_*.py")}:
        assert (ROOT / "dae_jax" / directory.relative_to(ROOT / "tests")).is_dir(), directory
