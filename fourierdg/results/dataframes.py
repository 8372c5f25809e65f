"""Per-class accuracies, paired tests and training histories as data frames, for `Results` and `Analysis`."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from fourierdg.errors import InputError
from fourierdg.results.naming import get_domain_titles
from fourierdg.results.records import RunRecord
from fourierdg.results.selection import RowResult
from fourierdg.results.statistics import Estimate, paired


def count_correct_by_class(record: RunRecord) -> pd.DataFrame:
    """For each class of the target: its count of `images`, of correct ones (`right`), and `accuracy` in percent."""
    if record.predictions is None:
        raise InputError(f"{record.id} has no single target, so its record contains no predictions")
    matrix = np.array(record.get_confusion())
    counts = {"images": matrix.sum(1), "right": matrix.diagonal()}
    frame = pd.DataFrame(counts, pd.Index(record.classes, name="class")).query("images > 0")
    return frame.assign(accuracy=100 * frame.right / frame.images).sort_index()


def compute_class_accuracies(records_by_label: Mapping[str, Iterable[RunRecord]]) -> pd.DataFrame:
    """The mean accuracy over seeds, with a row for each method and target, and a column for each class."""
    accuracies = {}
    for label, records in records_by_label.items():
        for record in records:
            accuracies[label, record.key.target, record.key.seed] = count_correct_by_class(record).accuracy
    frame = pd.DataFrame(accuracies).T.rename_axis(["method", "target", "seed"])
    return frame.groupby(level=["method", "target"], sort=False).mean()


def _test_difference(difference: Estimate | None) -> dict[str, float | None]:
    if difference is None:
        return {"seeds": 0}
    test = {"difference": difference.mean, "p": difference.compute_p_value(), "seeds": difference.sample_count}
    if difference.ci_half_width is None:
        return test
    return test | {
        "low": difference.mean - difference.ci_half_width,
        "high": difference.mean + difference.ci_half_width,
    }


def compute_paired_test(a: RowResult, b: RowResult) -> pd.DataFrame:
    """The difference a − b by domain and on average, with its 95% interval and a two-sided paired test."""
    differences = [paired(a.get_accuracies(domain), b.get_accuracies(domain)) for domain in a.domains]
    tests = [_test_difference(difference) for difference in [*differences, a.estimate_difference(b)]]
    index = pd.Index([*get_domain_titles(a.domains), "average"])
    if a.rule != "source":
        index.name = f"{a.rule} selection"
    return pd.DataFrame(tests, index, ["difference", "low", "high", "p", "seeds"]).astype({"p": float})


def collect_histories(records_by_label: Mapping[str, Iterable[RunRecord]]) -> pd.DataFrame:
    """Every per-epoch metric in long form, as seaborn takes it. Epochs count from 1 here."""
    rows = []
    for label, records in records_by_label.items():
        for record in records:
            for entry in record.history:
                metrics = {name: value for name, value in entry.items() if name not in ("epoch", "step", "logged")}
                for name, value in entry.get("logged", {}).items():  # a part may log a name such as `loss`
                    metrics[f"logged {name}" if name in entry else name] = value
                key = (label, record.key.target, record.key.seed, entry["epoch"] + 1, entry.get("step"))
                rows += [(*key, name, value) for name, value in metrics.items() if value is not None]
    return pd.DataFrame(rows, columns=["method", "target", "seed", "epoch", "step", "name", "value"])
