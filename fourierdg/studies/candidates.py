"""Expand a table's rows into run configurations. It needs no data, so invalid settings fail before any download."""

import math
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from fourierdg.errors import InputError
from fourierdg.methods.registry import Method, get_known_methods, resolve_method
from fourierdg.provenance.file_reads import hash_path
from fourierdg.results.plans import ComparisonConfig
from fourierdg.studies.search import sample_hyperparameters
from fourierdg.studies.study import Study
from fourierdg.training.spec import (
    RunConfig,
    create_run_config,
    get_setting_names,
    merge_settings,
    uses_digits_protocol,
)
from fourierdg.validation import validate_choice

MAX_RUNS = 20_000


def create_config_and_weights(
    dataset: str, method: Method, protocol: str, settings: dict[str, Any]
) -> tuple[RunConfig, Path | None]:
    """A run configuration and its initial weights file, if any. The configuration holds only the file's hash."""
    path = None
    if (weights := settings.get("weights")) not in (None, "pretrained", "random"):
        path = Path(str(weights)).expanduser().absolute()
        if not path.is_file():
            raise InputError(f"unknown weights {str(weights)!r}; give a file, or choose from pretrained, random")
        settings = settings | {"weights": f"file:{hash_path(path)}"}
    return create_run_config(dataset, method, protocol, **settings), path


def iterate_candidates(
    study: Study, table: ComparisonConfig, dataset: str, overrides: dict[str, Any], hparams_seed: int = 0, seed: int = 0
) -> Iterator[tuple[int, Method, RunConfig, Path | None]]:
    """The row index, method, configuration and weights file of each grid point. `hparams_seed` 0 is the defaults.

    Precedence, highest first: the row's settings, `overrides`, the table's settings and grids, the random search.
    """
    for index, row in enumerate(table.rows):
        method = study.methods.get(row.label) or resolve_method(row.method)
        names = get_setting_names(method.parts)
        shared = {key: value for key, value in merge_settings(table.settings, overrides).items() if key in names}
        settings = merge_settings(shared, row.settings)
        if hparams_seed:
            small_images = table.protocol.endswith("digits") or uses_digits_protocol(dataset, settings.get("backbone"))
            settings = sample_hyperparameters(method.parts, small_images, hparams_seed, seed) | settings
        if row.epochs_share != 1:
            full_length = create_run_config(dataset, method, table.protocol, **shared | {"weights": "random"})
            unit = "steps" if full_length.steps else "epochs"
            settings[unit] = max(1, round(getattr(full_length, unit) * row.epochs_share))
        grid = {key: values for key, values in row.grid.items() if key not in overrides}
        for values in product(*grid.values()):
            grid_point = dict(zip(grid, values, strict=True))
            yield index, method, *create_config_and_weights(dataset, method, table.protocol, settings | grid_point)


def validate_run_count(study: Study, overrides: dict[str, Any], runs_per_candidate: int) -> None:
    """Raise if the study would have more than `MAX_RUNS` runs."""
    count = runs_per_candidate * sum(
        table.search * math.prod(len(values) for key, values in row.grid.items() if key not in overrides)
        for table in study.tables
        for row in table.rows
    )
    if count > MAX_RUNS:
        raise InputError(f"{study.name} has at least {count:,} runs, and the limit is {MAX_RUNS:,}; use a smaller grid")


def validate_settings(study: Study, overrides: dict[str, Any]) -> None:
    """Raise for a setting that has an invalid value, or that nothing in the study would use."""
    methods = [study.methods.get(row.label) or resolve_method(row.method) for t in study.tables for row in t.rows]
    if not methods:  # a study of notebooks alone
        methods = [resolve_method(notebook.settings_of or Method(study.name, ())) for notebook in study.notebooks]
    valid_names = dict.fromkeys(key for method in methods for key in get_setting_names(method.parts))
    for key in [*overrides, *(key for table in study.tables for key in table.settings)]:
        if key not in valid_names:
            for owner, parts in get_known_methods().items():
                if any(key in part.settings() for part in parts):
                    names = ", ".join(dict.fromkeys(method.name for method in methods))
                    raise InputError(f"{key} is a setting of {owner}, and would change nothing in {names}")
        validate_choice("setting", key, valid_names)
    for table in study.tables:
        list(iterate_candidates(study, table, "", overrides))
