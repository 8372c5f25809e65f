"""Comparison configurations, and plans: a comparison applied to a dataset, stored before its runs start.

A plan names no run. Any record with one of its specs and the same data belongs to it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import product
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from fourierdg.files import hash_json, slugify
from fourierdg.results.metadata import CodeFingerprint, RunKey, VersionedModel, get_hyperparameters
from fourierdg.results.records import RunOutcome

SelectionRule = Literal["source", "leave-one-out", "oracle"]


class MethodConfig(BaseModel):
    """One row of a table. With a `grid`, every combination is trained, and the selection rule picks one."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    label: str
    method: str
    settings: dict[str, Any] = {}
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    published: str | None = None  # its name in the paper's table
    epochs_share: float = 1.0  # a fraction of the table's epochs, to give methods equal compute budgets


class ComparisonConfig(BaseModel):
    """Rows that share one protocol. The first is the baseline of the paired differences."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    key: str
    title: str
    rows: tuple[MethodConfig, ...]
    data: str | None = None
    protocol: str = "sam"
    settings: dict[str, Any] = {}
    seeds: Annotated[int, Field(ge=1, le=1000)] = 3
    single_source: bool = False
    rules: Annotated[tuple[SelectionRule, ...], Field(min_length=1)] = ("source",)
    ensemble: bool = False
    search: Annotated[int, Field(ge=1, le=1000)] = 1  # random search: the number of trials, with the defaults first
    quote: bool | tuple[str, ...] = False  # show the published rows of its benchmark: all, or those named
    published: tuple[str, str, str] | None = None  # paper, table and backbone in published.csv
    reduced: bool = False  # smaller than the papers' experiments by design
    figures: tuple[str, ...] = ("accuracy",)
    notes: tuple[str, ...] = ()


class HyperparameterConfig(BaseModel):
    """A candidate for model selection: a row with one combination of its grid, trained once for each `RunKey`."""

    row: int  # an index into the table's rows
    spec: dict[str, Any]  # without the fields of `RunKey`
    at_default: list[str] = []  # keys at their defaults, which a record of an earlier release may lack
    code: CodeFingerprint | None = None  # as it was when the plan was made
    seed: int | None = None  # set by a random search, which samples other candidates for each seed

    def find_changes(self, spec: dict[str, Any]) -> set[str]:
        """The settings that differ in a run's `spec`. The dataset's name is none: its fingerprint identifies it."""
        stored = {key: self.spec[key] for key in self.at_default} | get_hyperparameters(spec)
        return {key for key in stored | self.spec if stored.get(key, ...) != self.spec.get(key, ...)} - {"dataset"}

    def matches(self, spec: dict[str, Any]) -> bool:
        return not self.find_changes(spec)


class ComparisonPlan(VersionedModel):
    """A table's candidates, domains and seeds. Without `data_fingerprint`, it matches any official benchmark copy."""

    format: int = 3
    table: ComparisonConfig
    dataset: str
    dataset_title: str
    data_fingerprint: str | None
    official: bool
    all_domains: list[str]
    domains: list[str]  # the table's columns
    seeds: list[int]
    changes: dict[str, Any] = Field(default_factory=dict)  # settings that differ from the study's own
    candidates: list[HyperparameterConfig]
    planned: str = ""  # the time of creation, in ISO 8601
    quoted: tuple[str, str, str] | None = None  # the published table that it matches, if `table.quote` asks for one
    study: str = ""  # in the catalogue, the one that trains it; elsewhere, set if the study is the user's own
    cost: str = ""  # in the catalogue, text such as "36 runs, ~3 h" or "36 runs"

    @property
    def name(self) -> str:
        """The stem of the table's file names."""
        name = slugify(self.table.key)
        if self.dataset != self.table.data:
            name += f"-{slugify(self.dataset)}"
        return f"{name}-{hash_json(self.changes, 6)}" if self.changes else name

    def format_setting(self, key: str) -> str:
        """The distinct values of `key` joined by "or", excluding those sampled by a random search."""
        specs = [candidate.spec for candidate in self.candidates if candidate.seed is None]
        return " or ".join(dict.fromkeys(str(spec[key]) for spec in specs if key in spec))

    def get_searched_settings(self) -> list[str]:
        """The settings for which a random search sampled other values than the defaults."""
        defaults = {candidate.row: candidate.spec for candidate in self.candidates if candidate.seed is None}
        keys = []
        for candidate in self.candidates:
            if candidate.seed is not None:
                keys += [key for key, value in candidate.spec.items() if value != defaults[candidate.row][key]]
        return list(dict.fromkeys(keys))

    def get_run_keys(self, domain: str, seed: int) -> Iterator[RunKey]:
        """The key of a cell's main run, followed by those of the holdout runs of leave-one-out selection."""
        key = RunKey(None, domain, None, seed) if self.table.single_source else RunKey(domain, None, None, seed)
        yield key
        if "leave-one-out" in self.table.rules:
            yield from (key._replace(holdout=other) for other in self.all_domains if other != domain)

    def match_runs(self, runs: Iterable[RunOutcome]) -> list[list[RunOutcome]]:
        """For each candidate, the runs that have its spec, the plan's data and one of the plan's run keys."""
        keys = {key for domain, seed in product(self.domains, self.seeds) for key in self.get_run_keys(domain, seed)}
        runs_by_method = defaultdict(list)
        for run in runs:
            is_benchmark = run.official and run.spec["dataset"] == self.dataset
            same_data = run.data_fingerprint == self.data_fingerprint if self.data_fingerprint else is_benchmark
            if same_data and run.key in keys:
                runs_by_method[run.spec["method"]].append(run)
        return [
            [run for run in runs_by_method[candidate.spec.get("method")] if candidate.matches(run.spec)]
            for candidate in self.candidates
        ]


def merge_plans(plans: Iterable[ComparisonPlan]) -> list[ComparisonPlan]:
    """One plan for each table and dataset, newest first, with the union of their domains and seeds."""
    merged: dict[str, ComparisonPlan] = {}
    for plan in sorted(plans, key=lambda plan: plan.planned, reverse=True):
        specs = [candidate.spec | {"dataset": plan.data_fingerprint or plan.dataset} for candidate in plan.candidates]
        key = hash_json([plan.table.key, plan.changes, plan.table.rules, plan.table.single_source, specs])
        newer = merged.get(key, plan)
        union = {"domains": sorted({*newer.domains, *plan.domains}), "seeds": sorted({*newer.seeds, *plan.seeds})}
        merged[key] = newer.model_copy(update=union)
    return list(merged.values())


def migrate_plan(values: dict[str, Any], runs_by_id: dict[str, RunOutcome]) -> dict[str, Any]:
    """Convert a plan of format 1, which listed its runs by id. Its specs are taken from their records."""
    if values["format"] > 1:
        return values
    specs: dict[tuple[int, int], dict[str, Any]] = {}
    fingerprint = "unknown"
    for (row, grid_index, *_), _, run_id in values["runs"]:
        specs.setdefault((row, grid_index), {})
        if run := runs_by_id.get(run_id):
            specs[row, grid_index] = get_hyperparameters(run.spec)
            fingerprint = run.data_fingerprint
    return values | {
        "format": 2,
        "dataset_title": values["dataset"],
        "data_fingerprint": fingerprint,
        "all_domains": values["domains"],
        "domains": sorted({domain for (_, _, domain, _, _), *_ in values["runs"]}),
        "seeds": sorted({seed for (_, _, _, seed, _), *_ in values["runs"]}),
        "candidates": [{"row": row, "spec": spec} for (row, _), spec in specs.items()],
    }


def _format_label(spec: dict[str, Any], specs: list[dict[str, Any]]) -> str:
    """The method's name, with the settings in which `spec` differs from any of `specs`."""
    keys = [key for key in spec if key != "method" and any(other.get(key, spec[key]) != spec[key] for other in specs)]
    settings = ", ".join(f"{key}={spec[key]}" for key in keys)
    return f"{spec['method']} ({settings})" if settings else str(spec["method"])


def _create_plan_for_runs(key: str, runs: list[RunOutcome]) -> ComparisonPlan:
    all_specs = [get_hyperparameters(run.spec) | {"dataset": runs[0].spec["dataset"]} for run in runs]
    specs_by_hash = {hash_json(spec): spec for spec in all_specs}
    specs = sorted(specs_by_hash.values(), key=lambda spec: (spec["method"] != "erm", spec["method"]))
    rows = tuple(MethodConfig(label=_format_label(spec, specs), method=spec["method"]) for spec in specs)
    table = ComparisonConfig(key=key, title="Runs outside any study", rows=rows, protocol="", seeds=1, figures=())
    return ComparisonPlan(
        table=table.model_copy(update={"single_source": bool(runs[0].key.source)}),
        dataset=runs[0].spec["dataset"],
        dataset_title=runs[0].spec["dataset"],
        data_fingerprint=runs[0].data_fingerprint,
        official=runs[0].official,
        all_domains=runs[0].domains,
        domains=sorted({run.spec["target"] or run.spec["source"] for run in runs}),
        seeds=sorted({run.key.seed for run in runs}),
        candidates=[HyperparameterConfig(row=row, spec=spec) for row, spec in enumerate(specs)],
    )


def create_plans_for_unassigned_runs(runs: Iterable[RunOutcome]) -> list[ComparisonPlan]:
    """Group the runs that have one target or one source into plans, by dataset, backbone and training length."""
    groups = defaultdict(list)
    dataset_names: dict[str, str] = {}  # by fingerprint, so that a renamed directory keeps its table
    for run in runs:
        if bool(run.key.target) != bool(run.key.source) and not run.key.holdout:
            dataset = dataset_names.setdefault(run.data_fingerprint, run.spec["dataset"])
            shared = [dataset, *(run.spec.get(key) for key in ("backbone", "image_size", "epochs", "batch_size"))]
            groups[hash_json([shared, run.data_fingerprint, bool(run.key.source)], 6)].append(run)
    return [_create_plan_for_runs(f"runs-{group_hash}", group) for group_hash, group in groups.items()]
