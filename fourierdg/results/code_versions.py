"""Group the runs of one hyperparameter configuration by the version of their code."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fourierdg.results.metadata import CodeFingerprint, RunKey
from fourierdg.results.plans import ComparisonPlan, HyperparameterConfig
from fourierdg.results.records import RunOutcome

RunsByKey = dict[RunKey, RunOutcome]


@dataclass
class _CodeVersion:
    code: CodeFingerprint
    runs: RunsByKey = field(default_factory=dict)


def group_by_code_version(
    plan: ComparisonPlan, candidate: HyperparameterConfig, runs: list[RunOutcome], stale_reasons: Mapping[str, str]
) -> list[RunsByKey]:
    """A candidate's runs, given oldest first, for each version of its code.

    Versions without stale runs come first. Among them, the plan's own is followed by the others from new to old.
    """
    versions = [_CodeVersion(candidate.code)] if candidate.code else []
    sibling_codes = [other.code for other in plan.candidates if other.code and other.spec == candidate.spec]
    for run in reversed(runs):
        code = run.code_fingerprint
        in_other_row = any(sibling != candidate.code and sibling.matches(code) for sibling in sibling_codes)
        if in_other_row and not versions[0].code.matches(code):
            continue
        version = next((version for version in versions if version.code.matches(code)), None)
        if version is None:
            version = _CodeVersion(code)
            versions.append(version)
        version.code = version.code.merge(code)
        version.runs.setdefault(run.key, run)
    groups = [version.runs for version in versions]
    return sorted(groups, key=lambda group: any(run.id in stale_reasons for run in group.values()))
