"""Attach published rows to a plan, but only if its data, backbone and protocol are those of the publication."""

import logging

from fourierdg.methods.registry import resolve_method
from fourierdg.results.metadata import RUN_KEY_FIELDS
from fourierdg.results.plans import ComparisonPlan
from fourierdg.results.published import get_published_table, read_published_cells
from fourierdg.training.spec import RunConfig, create_run_config
from fourierdg.validation import validate_choice

logger = logging.getLogger(__name__)

_UNCONSTRAINED_FIELDS = {*RUN_KEY_FIELDS, "method", "precision", "zeta_rank"}
_UNCOMPARABLE_BACKBONES = {"alexnet"}  # torchvision's is not the network that was published


def _find_published_table(plan: ComparisonPlan) -> tuple[str, str, str] | None:
    """The paper, table number and backbone that match `plan`."""
    backbone = plan.format_setting("backbone")
    split = "single-source" if plan.table.single_source else "leave-one-out"
    expected = (plan.table.protocol.split("-")[0], plan.dataset, backbone, split)
    for cell in read_published_cells():
        if (cell["paper"], cell["dataset"], cell["backbone"], cell["protocol"]) == expected:
            return None if backbone in _UNCOMPARABLE_BACKBONES else (cell["paper"], cell["table"], backbone)
    return None


def _find_deviations(plan: ComparisonPlan, paper: str, backbone: str) -> list[str]:
    """The trainer's settings in which some row differs from the paper's protocol. A part's own settings may differ."""
    deviations = {}
    for spec in [candidate.spec for candidate in plan.candidates if candidate.seed is None]:
        method = resolve_method("dann" if "dann_weight" in spec else "erm")  # DomainBed gives DANN other Adam betas
        expected = create_run_config(plan.dataset, method, paper, backbone=backbone).model_dump(mode="json")
        for key in RunConfig.model_fields:
            if key not in _UNCONSTRAINED_FIELDS and spec[key] != expected[key]:
                deviations[key] = f"{key}={spec[key]}"
    return list(deviations.values())


def _format_citation(plan: ComparisonPlan, paper: str, table: str) -> str:
    if paper != "domainbed":
        return (
            f"Quoted rows are as Table {table} of the {paper.upper()} paper prints them, with any spread in brackets."
        )
    note = (
        "Quoted rows are DomainBed's (Gulrajani and Lopez-Paz, 2021; commit 7df6f06), with standard errors in brackets."
    )
    if plan.table.search != 20:
        note += f" They chose among 20 draws of hyperparameters, and the measured rows among {plan.table.search}."
    return note


def add_published_results(plan: ComparisonPlan) -> ComparisonPlan:
    """A copy of `plan` with the published table that `quote` requests, and a note: its source, or why it is absent."""
    if not plan.table.quote:
        return plan
    quoted = None
    match = _find_published_table(plan)
    if not plan.official:
        note = "Nothing is quoted, because the data is not a published benchmark."
    elif not match:
        note = f"Nothing is quoted, because we hold no table for {plan.format_setting('backbone')} under this protocol."
    elif deviations := _find_deviations(plan, match[0], match[2]):
        note = f"Nothing is quoted, because these differ from the published protocol: {', '.join(deviations)}."
    else:
        quoted = match
        note = _format_citation(plan, *match[:2])
        if not isinstance(plan.table.quote, bool):
            for name in plan.table.quote:
                validate_choice("published row", name, get_published_table(*match, plan.dataset))
    if not quoted:
        logger.warning(note)
    table = plan.table.model_copy(update={"notes": (*plan.table.notes, note)})
    return plan.model_copy(update={"quoted": quoted, "table": table})
