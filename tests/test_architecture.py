"""Imports go one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import ostinato

PACKAGE = Path(ostinato.__file__).parent


def imports_by_part():
    parts = {path.stem for path in PACKAGE.iterdir()}
    graph = {part: set() for part in parts}
    for path in PACKAGE.rglob("*.py"):
        own = Path(path.relative_to(PACKAGE).parts[0]).stem
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("ostinato"):
                graph[own] |= {f"{node.module}.{alias.name}".split(".")[1] for alias in node.names} & (parts - {own})
    return graph


def test_no_part_imports_one_that_imports_it():
    graph = imports_by_part()
    TopologicalSorter(graph).prepare()  # raises on a cycle
    documented = ["cells", "plan", "kernels", "engine", "tooling", "nn", "interop", "cli"]
    for place, part in enumerate(documented):
        assert not graph[part] & set(documented[place:]), part


def test_the_oracle_shares_no_code():
    assert imports_by_part()["reference"] == set()
