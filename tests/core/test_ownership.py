import ast
from pathlib import Path

import tierkv

PACKAGE = Path(tierkv.__file__).parent


def touching(names):
    """The packages whose code reads an attribute of one of these names."""
    files = [file for folder in PACKAGE.iterdir() for file in folder.rglob("*.py")]
    nodes = ((file, node) for file in files for node in ast.walk(ast.parse(file.read_text("utf-8"))))
    return {file.relative_to(PACKAGE).parts[0] for file, node in nodes if getattr(node, "attr", None) in names}


def test_only_the_core_takes_its_lock_or_reads_its_directory():
    assert touching({"lock", "directory"}) == {"core"}
    assert {"service", "connector"} < touching({"close"})
