"""The tests' environment has far more than a user's, so a missing dependency would go unseen."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]
COME_WITH_ANOTHER = {"jaxlib", "pydantic_core", "starlette"}  # JAX, pydantic and FastAPI pin these


def imported_packages():
    for path in ROOT.glob("moejax/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]


def normalised(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def test_every_import_is_a_declared_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for extra, own in project["optional-dependencies"].items() if extra != "test" for each in own]
    declared, homes = set(map(normalised, [*project["dependencies"], *extras])), packages_distributions()
    foreign = set(imported_packages()) - sys.stdlib_module_names - {"moejax"} - COME_WITH_ANOTHER
    assert {package for package in foreign if not declared & set(map(normalised, homes[package]))} == set()
