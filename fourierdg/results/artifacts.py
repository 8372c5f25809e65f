"""Timings and image figures, which need hardware or images and so can't be derived from run records."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from fourierdg.errors import CorruptFileError
from fourierdg.files import hash_json, resolve_output_path, slugify
from fourierdg.results.metadata import VersionedModel
from fourierdg.text_table import Number, TextTable


def _format_value(value: Any) -> Number | str:
    if isinstance(value, float):
        decimal_count = 2 if abs(value) < 10 else 1 if abs(value) < 100 else 0
        return Number(value, format_spec=f"z.{decimal_count}f")
    return Number(value, format_spec="d") if type(value) is int else str(value)


class Artifact(VersionedModel):
    """A table of measurements, or the caption of a figure, stored in the output directory's `exhibits/`."""

    kind: str
    dataset: str
    title: str
    notes: list[str]
    rows: tuple[dict[str, Any], ...] = ()

    @property
    def key(self) -> str:
        return slugify(f"{self.kind}-{self.dataset}")

    def save(self, output_directory: str | Path) -> Path:
        """Write the artifact, and return its path. It gets a hash if another dataset's artifact has its key."""
        path = resolve_output_path(output_directory) / "exhibits" / f"{self.key}.json"
        with suppress(FileNotFoundError, CorruptFileError):
            if self.read(path).dataset != self.dataset:
                return self.model_copy(update={"kind": f"{hash_json(self.dataset, 6)}-{self.kind}"}).save(
                    output_directory
                )
        self.write(path)
        return path

    def to_table(self) -> TextTable:
        """Format the rows, with about three significant digits."""
        table = TextTable(self.key, self.title, list(self.rows[0]), notes=list(self.notes))
        for row in self.rows:
            table.add_row([_format_value(row.get(name, "")) for name in table.header])
        return table
