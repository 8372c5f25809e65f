"""The package's source files at import time. `provenance.export_check` detects later edits by comparing with them."""

from pathlib import Path

IMPORTED_SOURCES = {path: path.read_bytes() for path in Path(__file__).resolve().parent.rglob("[!_]*.py")}
