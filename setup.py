"""Refuses to build from a checkout whose symbolic links are plain files: the wheel would silently lack a package."""

from pathlib import Path

from setuptools import setup

if not (Path(__file__).parent / "tierkv" / "connector" / "__init__.py").is_file():
    raise SystemExit("tierkv/connector must be a link to ../connector. Clone with `git clone -c core.symlinks=true`.")

setup()
