"""Imports go one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import ostinato

PACKAGE = Path(ostinato.__file__).parent


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ostinato"):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports_by_part():
    parts = {path.stem for path in PACKAGE.iterdir()}
    graph = {part: set() for part in parts}
    for path in PACKAGE.rglob("*.py"):
        own = Path(path.relative_to(PACKAGE).parts[0]).stem
        graph[own] |= {name.split(".")[1] for name in imports_of(path)} & (parts - {own})
    return graph


def test_no_part_imports_one_that_imports_it():
    graph = imports_by_part()
    TopologicalSorter(graph).prepare()  # raises on a cycle
    documented = ["compat", "cells", "spec", "backends", "engine", "integrations", "scan", "nn"]
    documented += ["phases", "takeover", "cli"]
    for place, part in enumerate(documented):
        assert not graph[part] & set(documented[place:]), part


def test_the_oracle_shares_no_code():
    assert not any(imports_of(PACKAGE / "testing/reference.py"))


def test_only_its_own_folder_and_the_registry_name_a_back_end():
    for path in PACKAGE.rglob("*.py"):
        if path.name != "registry.py":
            named = {name.split(".")[2] for name in imports_of(path) if name.startswith("ostinato.backends.")}
            assert named & {"triton", "simd"} <= set(path.relative_to(PACKAGE).parts), path


def test_the_engine_imports_nothing_inside_a_function():
    for path in PACKAGE.glob("engine/*.py"):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        assert all(node in tree.body for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)), path
