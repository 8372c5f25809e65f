"""Write the README's figure, docs/sam.jpg, from the output of the SAM lesson's cell tagged `readme`."""

import base64
from pathlib import Path

import nbformat

ROOT = Path(__file__).resolve().parent.parent

notebook = nbformat.read(ROOT / "nbs" / "methods" / "02_sam.ipynb", as_version=4)
[cell] = [cell for cell in notebook.cells if "readme" in cell.metadata.get("tags", [])]
(ROOT / "docs" / "sam.jpg").write_bytes(base64.b64decode(cell.outputs[-1].data["image/jpeg"]))
