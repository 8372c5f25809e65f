"""Export the notebooks to fourierdg/, or with --check, fail if that would change a file.

nbdev exports into a temporary copy. So the module of a deleted notebook is removed, hand-written modules are never
touched, and unchanged files are not rewritten while a study may be importing them.
"""

import ast
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
EXPORTED_PACKAGES = ("methods", "experiments")


def read_exported_modules(root: Path) -> dict[Path, bytes]:
    paths = [path for name in EXPORTED_PACKAGES for path in (root / "fourierdg" / name).rglob("*.py")]
    return {path.relative_to(root): path.read_bytes() for path in paths}


def check_cell(notebook: Path, source: str) -> None:
    """Exit if the cell exports invalid syntax, or exports to a hand-written package."""
    target = re.search(r"(?m)^#\s?\|\s*default_exp\s+(\S+)", source)
    if target and target[1].partition(".")[0] not in EXPORTED_PACKAGES:
        sys.exit(f"{notebook} exports to {target[1]}; only {' and '.join(EXPORTED_PACKAGES)} are exported packages")
    if re.search(r"(?m)^#\s?\|\s*export", source):
        try:
            ast.parse(source)
        except SyntaxError as error:
            sys.exit(f"{notebook} has a syntax error ({error.msg}): {(error.text or '').strip()}")


def export_notebooks() -> dict[Path, bytes]:
    for notebook in sorted(ROOT.glob("nbs/[!.]*/*.ipynb")):
        for cell in json.loads(notebook.read_bytes())["cells"]:
            if cell["cell_type"] == "code":
                check_cell(notebook.relative_to(ROOT), "".join(cell["source"]))
    with tempfile.TemporaryDirectory() as directory:
        copy = Path(directory)
        shutil.copytree(ROOT / "nbs", copy / "nbs")
        shutil.copy(ROOT / "pyproject.toml", copy)
        (copy / "fourierdg").mkdir()
        subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=copy, check=True)
        return read_exported_modules(copy)


def main() -> None:
    expected = export_notebooks()
    current = read_exported_modules(ROOT)
    stale_paths = sorted(path for path in expected.keys() | current.keys() if expected.get(path) != current.get(path))
    if stale_paths and "--check" in sys.argv:
        sys.exit(f"The export is stale; run `make export`: {', '.join(map(str, stale_paths))}")
    for path in stale_paths:
        if path in expected:
            (ROOT / path).parent.mkdir(exist_ok=True)
            (ROOT / path).write_bytes(expected[path])
        else:
            (ROOT / path).unlink()


if __name__ == "__main__":
    main()
