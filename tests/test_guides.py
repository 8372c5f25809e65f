"""The guides never modify or delete a reader's files. `nbdev-test` runs them with their own examples."""

import ast

import nbformat
import pytest
from conftest import ROOT, TINY_SETTINGS

GUIDES = sorted(ROOT.glob("nbs/guides/*.ipynb"))


def read_code_cells(guide):
    return [cell for cell in nbformat.read(guide, 4).cells if cell.cell_type == "code"]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("guide", GUIDES, ids=lambda path: path.stem)
def test_guide_calls_no_destructive_function(guide):
    nodes = [node for cell in read_code_cells(guide) for node in ast.walk(ast.parse(cell.source))]
    identifiers = {getattr(node, "attr", None) or getattr(node, "id", None) for node in nodes}
    assert not identifiers & {"rmtree", "unlink", "rmdir", "remove", "removedirs", "rename", "move", "system"}


def test_data_guide_leaves_user_directories_unchanged(mutable_dataset_directory, output_directory):
    output_directory.mkdir()
    (output_directory / "thesis.tex").write_text("years of work")
    original_files = read_files(mutable_dataset_directory)
    namespace = {"__name__": "guide"}
    for cell in read_code_cells(GUIDES[0]):
        exec(cell.source, namespace)
        if "parameters" in cell.metadata.get("tags", []):
            namespace |= {
                "images": mutable_dataset_directory,
                "out": output_directory,
                "settings": TINY_SETTINGS | {"protocol": "mgfa"},
            }
    namespace["temporary_directory"].cleanup()

    assert read_files(mutable_dataset_directory) == original_files
    assert (output_directory / "thesis.tex").read_text() == "years of work"
    assert namespace["record"].classes == ["cat", "dog", "eel"]
    assert (namespace["model_directory"] / "model.safetensors").exists()
