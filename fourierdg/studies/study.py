"""The definition of a study, and how one is created from a list of methods or from a TOML file."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from fourierdg.data.benchmarks import BENCHMARKS
from fourierdg.errors import InputError, format_validation_error
from fourierdg.files import read_text
from fourierdg.methods.registry import Method, resolve_method
from fourierdg.provenance.backbone_hash import register_backbone_setting
from fourierdg.results.metadata import RUN_KEY_FIELDS
from fourierdg.results.plans import ComparisonConfig
from fourierdg.training.spec import DEFAULT_PROTOCOL, get_setting_names
from fourierdg.user_code import include_files
from fourierdg.validation import raise_if_any, validate_choice

NAMED_DATASETS = ("demo", *BENCHMARKS)  # any other `data` is a path


@dataclass(frozen=True)
class Notebook:
    """A notebook of `nbs/experiments/` that runs after a study's training, and its inputs."""

    name: str
    data: str | None = None
    settings_of: str | None = None  # a method, whose settings it takes as its parameter `settings`
    weights_from: tuple[str, str] | None = None  # a table key and a method; its parameter `run` is their first run
    needs_gpu: bool = False  # under Slurm, it is submitted as a job


SUMMARY_NOTEBOOK = Notebook("study")  # runs last, for any complete study


@dataclass(frozen=True)
class Study:
    """Tables, and the notebooks that run after them."""

    name: str
    title: str
    tables: tuple[ComparisonConfig, ...] = ()
    notebooks: tuple[Notebook, ...] = ()
    methods: dict[str, Method] = field(default_factory=dict)  # by row label; any other row's is resolved by name
    hint: str = ""  # the command prints it after the report


def reject_per_run_settings(settings: dict[str, Any]) -> None:
    """Raise for the settings that a table assigns to each of its runs."""
    invalid_keys = settings.keys() & {*RUN_KEY_FIELDS, "protocol"}
    raise_if_any("a study sets these for each run itself; see its targets, seeds and protocol", invalid_keys)


def _label_methods(methods: Any) -> dict[str, Any]:
    """The rows by label. In a list, a label is the method's name, with its settings if the name occurs twice."""
    if isinstance(methods, Mapping):
        invalid_labels = [repr(label) for label in methods if not (isinstance(label, str) and label.strip())]
        raise_if_any("a row's name must be text", invalid_labels)
        return dict(methods)
    resolved = [resolve_method(method) for method in (methods if isinstance(methods, list | tuple) else [methods])]
    names = [method.name for method in resolved]
    by_label = {}
    for method in resolved:
        overrides = ", ".join(f"{key}={value}" for key, value in method.overrides.items())
        label = f"{method.name} ({overrides})" if overrides and names.count(method.name) > 1 else method.name
        if label in by_label:
            raise InputError(f"the method {label} is listed twice")
        by_label[label] = method
    return by_label


def _resolve_grid(grid: Any, shared: dict[str, Any]) -> dict[str, Any]:
    """A copy of `grid` in which each backbone module is replaced with its registered name."""
    if not isinstance(grid, Mapping):
        raise InputError(f"a grid gives a list of values for each setting; got {grid!r}")
    if not isinstance(grid.get("backbone"), list | tuple):
        return dict(grid)
    names = [register_backbone_setting({"backbone": backbone}, shared)["backbone"] for backbone in grid["backbone"]]
    return {**grid, "backbone": names}


def _parse_row(label: str, entry: Any, grid: dict[str, Any], shared: dict[str, Any]) -> tuple[Method, dict[str, Any]]:
    """A row's method and its `MethodConfig` fields. `entry` is a method, or a dict of `method`, `grid` and settings."""
    settings = dict(entry) if isinstance(entry, Mapping) else {"method": entry}
    if "method" not in settings:
        raise InputError(f'the row {label!r} has no method, such as {{"method": "sam", "beta": 0}}')
    method = resolve_method(settings.pop("method"))
    row_grid = _resolve_grid(settings.pop("grid", {}), shared | settings)
    reject_per_run_settings(settings | row_grid)
    valid_names = get_setting_names(method.parts)
    for key in settings | row_grid:
        validate_choice(f"setting of the row {label!r}:", key, valid_names)
    settings = method.overrides | settings
    row_grid = {key: values for key, values in grid.items() if key in valid_names and key not in settings} | row_grid
    settings = register_backbone_setting(settings, shared)
    return method, {"label": label, "method": method.name, "settings": settings, "grid": row_grid}


def create_comparison(
    name: str, title: str, methods: Any, protocol: str | None, grid: dict[str, Any], **fields: Any
) -> Study:
    """A study of one table, with a row for each method. `fields` are further fields of its `ComparisonConfig`."""
    shared = register_backbone_setting(fields.get("settings", {}))
    grid = _resolve_grid(grid, shared)
    reject_per_run_settings(grid | shared)
    rows = {label: _parse_row(label, entry, grid, shared) for label, entry in _label_methods(methods).items()}
    if not rows:
        raise InputError("a comparison needs at least one method")
    valid_names = dict.fromkeys(key for method, _ in rows.values() for key in get_setting_names(method.parts))
    for key in grid:
        validate_choice("grid setting", key, valid_names)
    fields |= {"key": name, "title": title, "protocol": protocol or DEFAULT_PROTOCOL, "settings": shared}
    fields["rows"] = [row for _, row in rows.values()]
    try:
        table = ComparisonConfig.model_validate({"figures": ("accuracy", "curves", "confusion")} | fields)
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from None
    if table.search > 1 and not table.protocol.startswith("domainbed"):
        raise InputError("search is DomainBed's, and needs the protocol domainbed; under another, give a grid")
    return Study(name, title, (table,), methods={label: method for label, (method, _) in rows.items()})


class _StudyFile(BaseModel):
    model_config = ConfigDict(extra="allow")  # for `_TABLE_KEYS`, which ComparisonConfig validates
    methods: list[str] | dict[str, Any]
    name: str | None = None
    title: str | None = None
    data: str | None = None
    include: list[str] = []
    protocol: str | None = None
    settings: dict[str, Any] = {}
    grid: dict[str, Any] = {}


_TABLE_KEYS = ("seeds", "single_source", "rules", "ensemble", "search", "quote")


def read_study(path: Path, extra_includes: Sequence[str | Path] = ()) -> Study:
    """Read a TOML study, and run its `include` files. Its relative paths start at the file's directory."""

    def resolve_path(name: str) -> str:
        return str(path.absolute().parent / Path(name).expanduser())

    text = read_text(path)
    try:
        values = tomllib.loads(text)
        for key in values:
            validate_choice("key", key, [*_StudyFile.model_fields, *_TABLE_KEYS])
        file = _StudyFile.model_validate(values)
        include_files([*extra_includes, *map(resolve_path, file.include)])
        for settings in [file.settings, *(file.methods.values() if isinstance(file.methods, dict) else ())]:
            if isinstance(settings, dict) and settings.get("weights", "random") not in ("random", "pretrained"):
                settings["weights"] = resolve_path(str(settings["weights"]))
        data = file.data if file.data in (None, *NAMED_DATASETS) else resolve_path(str(file.data))
        name = file.name or file.title or path.stem
        fields = {"data": data, "settings": file.settings, **(file.model_extra or {})}
        return create_comparison(name, file.title or name, file.methods, file.protocol, file.grid, **fields)
    except (tomllib.TOMLDecodeError, ValidationError, InputError) as error:
        message = format_validation_error(error) if isinstance(error, ValidationError) else str(error)
        if isinstance(error, tomllib.TOMLDecodeError) and ("\\" in message or "hex" in message):
            message += " (write a Windows path in single quotes)"
        raise InputError(f"{path}: {message}") from None
