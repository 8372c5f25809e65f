"""Distinct labels, slugs and file names for distinct names. A name without a collision is unchanged."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from fourierdg.files import hash_json, slugify
from fourierdg.results.plans import ComparisonPlan, SelectionRule

_FIXED_COLUMNS = {"method", "origin", "seeds", "average", "difference"}


def reserve_name(name: str, used_names: set[str], template: str = "{} ({})") -> str:
    """Add `name` to `used_names` and return it. If it is in use, it first gets a number through `template`."""
    unique_name = name
    number = 1
    while unique_name in used_names:
        number += 1
        unique_name = template.format(name, number)
    used_names.add(unique_name)
    return unique_name


def assign_slugs(names: Iterable[str], reserved: Collection[str] = ()) -> dict[str, str]:
    """A distinct slug by name. All names that share a slug get a hash, so a new name never takes another's slug."""
    slugs = {name: slugify(name) for name in names}
    counts = Counter([*slugs.values(), *reserved])
    used_slugs = set(counts)
    return {
        name: slug if counts[slug] == 1 else reserve_name(f"{slug}-{hash_json(name, 6)}", used_slugs, "{}-{}")
        for name, slug in slugs.items()
    }


def get_domain_titles(domains: Sequence[str]) -> list[str]:
    """Each domain's column title. It ends in "(domain)" if the name is also that of a fixed column."""
    used_titles = set(domains)
    return [
        reserve_name(f"{name} (domain)", used_titles) if name.lower() in _FIXED_COLUMNS or name[:2] == "Δ " else name
        for name in domains
    ]


def get_table_key(name: str, rule: SelectionRule) -> str:
    """The stem of the files of the table `name` under `rule`."""
    return name if rule == "source" else f"{name}-{rule}"


def _list_keys(name: str, plan: ComparisonPlan) -> set[str]:
    return {name, *(get_table_key(name, rule) for rule in plan.table.rules)}


def get_table_id(plan: ComparisonPlan) -> str:
    """A hash of the exact names that `plan.name` abbreviates. The versions of one table share it."""
    return hash_json([plan.table.key, plan.dataset, plan.changes])


def name_plans(
    plans: Sequence[ComparisonPlan], fixed: Sequence[ComparisonPlan], reserved: Collection[str]
) -> dict[str, ComparisonPlan]:
    """`plans`, given newest first, by distinct file names that avoid `reserved` and the names of the `fixed` plans.

    Different tables that would share a file all get a hash. Of one table's versions, all but the newest get another.
    """
    table_ids = defaultdict(set, {key: {""} for key in reserved})  # by file name
    for plan in [*fixed, *plans]:
        for key in _list_keys(plan.name, plan):
            table_ids[key].add(get_table_id(plan))
    used_names = set(table_ids)
    named_ids = set(map(get_table_id, fixed))
    named_plans = {}
    for plan in plans:
        name = plan.name
        table_id = get_table_id(plan)
        if any(len(table_ids[key]) > 1 for key in _list_keys(name, plan)):
            name += f"-{table_id[:6]}"
        if table_id in named_ids:
            specs = [candidate.spec for candidate in plan.candidates]
            name += f"-{hash_json([plan.data_fingerprint, specs, plan.table.rules], 6)}"
        named_ids.add(table_id)
        named_plans[name if name == plan.name else reserve_name(name, used_names, "{}-{}")] = plan
    return named_plans
