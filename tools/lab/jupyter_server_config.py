"""JupyterLab's settings for `make lab`."""

import json
import warnings
from pathlib import Path


def keep_metadata(model, path, contents_manager):
    """Don't save the details of this machine's Python into a notebook, so that opening one changes nothing in git."""
    saved = Path(contents_manager.root_dir, path.lstrip("/"))
    if model["type"] != "notebook" or not saved.exists():
        return
    before, now = json.loads(saved.read_bytes())["metadata"], model["content"]["metadata"]
    if now.get("kernelspec", {}).get("name") == before.get("kernelspec", {}).get("name", "python3"):
        for key in ("kernelspec", "language_info"):
            now.pop(key, None)
            if key in before:
                now[key] = before[key]


c = get_config()  # noqa: F821 (Jupyter provides it)
c.LabApp.default_url = "/lab/tree/nbs/index.ipynb"
c.FileContentsManager.pre_save_hook = keep_metadata
warnings.filterwarnings("ignore", "Overriding existing pre_save_hook")  # Jupyter applies each setting twice
