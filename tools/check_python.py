"""For the Makefile: exit with a message if this Python is too old, and print `--clear` if .venv is another one's.

It runs before anything is installed, and under any Python 3.
"""

import platform
import sys
from configparser import ConfigParser
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

settings = ConfigParser()
settings.read(ROOT / "settings.ini", encoding="utf-8")
min_version = settings["DEFAULT"]["min_python"]
if sys.version_info < tuple(map(int, min_version.split("."))):
    sys.exit(f"fourierdg needs Python {min_version} or later, and {sys.executable} is {platform.python_version()}")

venv = ROOT / ".venv"
has_same_executable = (venv / "bin" / "python").resolve() == Path(sys.executable).resolve()
has_same_version = any(venv.glob(f"lib/python{sys.version_info.major}.{sys.version_info.minor}*"))
if venv.exists() and not (has_same_executable and has_same_version):
    print("--clear")
