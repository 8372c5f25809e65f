"""Every built-in study, as data. After changing a table on a benchmark, run `make reference`: reports list it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fourierdg.data.benchmarks import BENCHMARKS
from fourierdg.errors import InputError
from fourierdg.results.plans import ComparisonConfig, MethodConfig
from fourierdg.studies.study import Notebook, Study, read_study
from fourierdg.user_code import include_files
from fourierdg.validation import validate_choice

# A prototype's measured step times on one H100 with PACS, by method, backbone, image size and batch size.
H100_STEP_SECONDS = {
    ("sam", "resnet50", 224, 16): 0.0169,
    ("sam", "resnet18", 224, 16): 0.0071,
    ("mgfa", "resnet18", 224, 128): 0.0085,
    ("erm", "resnet18", 224, 128): 0.0085,  # MGFA's time, which was 1.6% above its baseline's
}

_BASELINE = MethodConfig(label="Baseline", method="erm", published="DeepAll")
_SAM = MethodConfig(label="SAM", method="sam", published="SAM")
_FACT = MethodConfig(label="FACT", method="fact", published="FACT")
_SAM_NOTE = "Follows the authors' code where it differs from the paper, but mixed images keep their floats, and the learning rate drops at 80%, not an epoch sooner."


def _create_sam_table(key: str, number: str, data: str, backbone: str, *notes: str) -> ComparisonConfig:
    return ComparisonConfig(
        key=key,
        title=f"SAM, Table {number}",
        data=data,
        protocol="sam" if data == "pacs" else key,
        rows=(_BASELINE, _FACT, _SAM),
        published=("sam", number, backbone),
        figures=("accuracy", "curves"),
        notes=(_SAM_NOTE, *notes),
    )


_MASF_NOTE = "MASF's average is quoted as printed; its row averages 82.67."
_OFFICE_NOTE = "The paper says only ResNet; its baselines are ResNet-18's. The 90/10 split is not the authors' own."
_DIGITS_NOTE = "The paper gives no augmentation for Digits-DG, and we use none."
_SAM_PACS = _create_sam_table("sam-pacs", "II", "pacs", "resnet50", _MASF_NOTE)
_SAM_OFFICE = _create_sam_table("sam-office-home", "III", "office_home", "resnet18", _OFFICE_NOTE)
_SAM_DIGITS = _create_sam_table("sam-digits", "IV", "digits_dg", "convnet", _DIGITS_NOTE)
_SAM_ABLATION = ComparisonConfig(
    key="sam-ablation",
    title="SAM, Table V (the mixing policy)",
    data="pacs",
    published=("sam", "V", "resnet50"),
    rows=(
        _SAM,
        *(
            MethodConfig(label=f"Model {key}", method="sam", settings={"policy": key}, published=key)
            for key in "ABCDEFGH"
        ),
        MethodConfig(label="Teacher, no mixing", method="sam", settings={"policy": "none"}),
    ),
    notes=(_SAM_NOTE, "Each model flips one entry of SAM's policy. The control without mixing is ours."),
)
_SAM_FIGURES = tuple(Notebook(name, "pacs") for name in ("amplitude_and_phase", "sam_method", "mixing_pairs"))

_AGG = MethodConfig(label="Baseline", method="erm", published="AGG")
# γ₀ is selected on source validation for each target and seed. The row with γ₀ = 1 reuses a quarter of those runs.
_MGFA = MethodConfig(label="MGFA", method="mgfa", grid={"gamma0": [0.5, 1.0, 1.5, 2.0]}, published="MGFA")
_MGFA_ONE = MethodConfig(label="MGFA, γ₀ = 1", method="mgfa", settings={"gamma0": 1.0})
_RESNET_NOTE = (
    "JiGen's augmentation at 224 px, not 222; torchvision's first ImageNet weights, which we assume the paper used."
)
_BACKBONE_NOTES = {
    "alexnet": "A different network: torchvision's AlexNet, where the paper used a converted CaffeNet.",
    "convnet": f"{_DIGITS_NOTE} The network has no batch norm, so MGFA can diverge on it.",
}


def _create_mgfa_table(
    key: str, title: str, number: str | None, *notes: str, data: str = "pacs", backbone: str = "resnet18", **fields: Any
) -> ComparisonConfig:
    fields = {"rows": (_AGG, _MGFA_ONE, _MGFA), "published": number and ("mgfa", number, backbone)} | fields
    fields |= {"settings": {"backbone": backbone}, "notes": (_BACKBONE_NOTES.get(backbone, _RESNET_NOTE), *notes)}
    return ComparisonConfig(key=f"mgfa-{key}", title=f"MGFA, {title}", data=data, protocol="mgfa", **fields)


_MGFA_PACS = tuple(
    _create_mgfa_table(f"pacs-{name}", "Table 1", "1", backbone=name) for name in ("resnet18", "resnet50", "alexnet")
)
_VLCS_NOTE = "The paper's text gives a gain of 1.62; its table gives 1.80."
_AVERAGES_NOTE = "The published averages are cut off in our copy; those shown are the rows' means."
_MGFA_VLCS = _create_mgfa_table("vlcs", "Table 2", "2", _VLCS_NOTE, data="vlcs", backbone="alexnet")
_MGFA_DIGITS = _create_mgfa_table("digits", "Table 2", "2", _AVERAGES_NOTE, data="digits_dg", backbone="convnet")
_MGFA_SINGLE = tuple(
    _create_mgfa_table(
        f"single-{data.replace('_', '-')}",
        "Table 3 (one source)",
        "3",
        *notes,
        data=data,
        backbone=backbone,
        single_source=True,
    )
    for data, backbone, *notes in [
        ("pacs", "resnet18", "The paper's text gives a gain of 3.07; its table gives 2.88."),
        ("vlcs", "alexnet"),
        ("digits_dg", "convnet", "The published column headings are garbled in our copy; their order is our reading."),
    ]
)
_MGFA_ABLATION = _create_mgfa_table(
    "ablation",
    "Table 4 (sampling and schedule)",
    "4",
    "All rows use γ₀ = 1. Random sampling is our reading: one sample of isotropic noise with the class covariance's trace. The rows with V are ours.",
    rows=(
        _AGG,
        MethodConfig(label="Random sampling", method="mgfa", settings={"isotropic": True}, published="random-sampling"),
        MethodConfig(label="Fixed γ₀", method="mgfa", settings={"gamma_ramp": False}, published="fixed-gamma"),
        MethodConfig(label="MGFA", method="mgfa", published="MGFA"),
        *(MethodConfig(label=f"Sampled, V = {v}", method="mgfa", settings={"samples": v}) for v in (1, 5, 25)),
    ),
)
_SWEEP = [MethodConfig(label=f"γ₀ = {g:g}", method="mgfa", settings={"gamma0": g}) for g in (0.25, 0.5, 1.0, 1.5, 2.0)]
_SWEEP_NOTE = "The sweep shows target accuracy for every γ₀, and chooses none."
_MGFA_GAMMA = _create_mgfa_table(
    "gamma", "Fig. 3 (the strength γ₀)", None, _SWEEP_NOTE, rows=(_AGG, *_SWEEP), figures=("gamma",)
)
_BATCH_NORM = tuple(
    ComparisonConfig(
        key=f"mgfa-{backbone.replace('_', '-')}",
        title=f"MGFA {preposition} batch norm",
        protocol="mgfa",
        settings={"backbone": backbone},
        rows=(MethodConfig(label="Baseline", method="erm"), _MGFA_ONE),
        notes=("MGFA's digits protocol, unchanged. This table is ours, and not the paper's.",),
    )
    for backbone, preposition in [("convnet", "without"), ("convnet_bn", "with")]
)
_MGFA_FIGURES = _create_mgfa_table(
    "figures", "Figs. 1, 2 and 4", None, rows=(_AGG, _MGFA_ONE), figures=("zeta", "class_accuracy", "confusion")
)
_INVERSION = Notebook("inverted_features", "pacs", weights_from=(_MGFA_FIGURES.key, "mgfa"), needs_gpu=True)
_OVERHEAD = tuple(
    Notebook("overhead", data, settings_of="mgfa", needs_gpu=True) for data in ("pacs", "vlcs", "digits_dg")
)


def _create_equal_budget_rows(*methods: str) -> tuple[MethodConfig, ...]:
    """Rows that see equally many images. SAM makes four views of each, so it gets a quarter of the epochs."""
    return tuple(MethodConfig(label=m, method=m, epochs_share=0.25 if "sam" in m.split("+") else 1) for m in methods)


CANDIDATES = (
    "trivialaugment+ema", "trivialaugment+swad", "trivialaugment+mixstyle+ema", "trivialaugment+mixstyle+mgfa+ema",
    "sam+mgfa+ema", "trivialaugment+sam+mgfa+ema",
)  # fmt: skip
_BUDGET_NOTE = "Every row passes as many images through the network, but for rounding to whole batches."
_SEARCH = ComparisonConfig(
    key="recipe-search",
    title="The search for the recipe",
    protocol="best",
    seeds=1,
    settings={"backbone": "convnet", "epochs": 32},
    rows=_create_equal_budget_rows("erm", "sam", "mgfa", *CANDIDATES),
    notes=(
        _BUDGET_NOTE,
        f"The last {len(CANDIDATES)} rows are every variant that was tried. All rows clip the gradient, because some diverge without that. The highest average on digits3 became the recipe, so that average is optimistic.",
    ),
)
_BEYOND = tuple(
    ComparisonConfig(
        key=f"beyond-{backbone}",
        title="Beyond the papers",
        data="pacs",
        protocol="best",
        settings={"backbone": backbone},
        rows=tuple(
            row.model_copy(update={"settings": {"batch_size": 16}}) if row.method == "sam" else row  # 64 views a step
            for row in _create_equal_budget_rows("erm", "sam", "mgfa", "best")
        ),
        ensemble=True,
        notes=(
            _BUDGET_NOTE,
            f"The recipe, best, is one of {len(CANDIDATES)} variants. It was fixed on digits3, by one seed's average over held-out domains, before any run on PACS.",
        ),
    )
    for backbone in ("resnet18", "resnet50")
)
_PACS_SMALL = _BEYOND[0].model_copy(
    update={
        "key": "pacs-small",
        "reduced": True,
        "figures": ("accuracy", "zeta", "class_accuracy"),
        "title": "Both methods and the recipe, at a laptop's size",
        "settings": {"backbone": "resnet18", "image_size": 112, "epochs": 12},
        "notes": (
            "Reduced: 112 px and 12 epochs' worth of images, so not comparable with published numbers.",
            *_BEYOND[0].notes,
        ),
    }
)


def _adapt_to_demo(table: ComparisonConfig, **changes: Any) -> ComparisonConfig:
    fields = {"key": f"demo-{table.key}", "title": f"In the manner of {table.title}", "data": "demo", "seeds": 2}
    return table.model_copy(update={**fields, "published": None, "settings": {}, "notes": (), **changes})


_DEMO = ComparisonConfig(
    key="demo",
    title="Both methods and the baseline",
    data="demo",
    rows=(_BASELINE, _SAM, MethodConfig(label="MGFA", method="mgfa")),
    figures=("accuracy", "curves", "zeta"),
)
_DEMO_FULL = (
    _DEMO,
    _adapt_to_demo(_SAM_PACS, figures=()),
    _adapt_to_demo(_SAM_ABLATION),
    _adapt_to_demo(_MGFA_PACS[0], rules=("source", "leave-one-out", "oracle"), rows=(_AGG, _MGFA), figures=()),
    _adapt_to_demo(_MGFA_SINGLE[0], settings={"epochs": 18}),
    *map(_adapt_to_demo, (_MGFA_ABLATION, _MGFA_GAMMA, _MGFA_FIGURES)),
    _adapt_to_demo(_BEYOND[0], title="The recipe at an equal budget", settings={"epochs": 16}),
)
_DEMO_FIGURES = tuple(replace(notebook, data="demo") for notebook in _SAM_FIGURES)
_DEMO_INVERSION = replace(_INVERSION, data="demo", weights_from=(f"demo-{_MGFA_FIGURES.key}", "mgfa"))
_DEMO_NOTEBOOKS = (*_DEMO_FIGURES, _DEMO_INVERSION, replace(_OVERHEAD[0], data="demo"))
_DEMO_HINT = (
    "On PACS, a laptop can run the study pacs-small. The papers' own experiments, the study papers, need a GPU."
)

_PAPERS = [
    Study("sam-pacs", "SAM, Table II", (_SAM_PACS,)),
    Study("sam-office-home", "SAM, Table III", (_SAM_OFFICE,)),
    Study("sam-digits", "SAM, Table IV", (_SAM_DIGITS,)),
    Study("sam-ablation", "SAM, Table V, and a control", (_SAM_ABLATION,)),
    Study("sam-figures", "SAM, Figs. 1–3", notebooks=_SAM_FIGURES),
    Study("mgfa-pacs", "MGFA, Table 1", _MGFA_PACS),
    Study("mgfa-vlcs", "MGFA, Table 2, left", (_MGFA_VLCS,)),
    Study("mgfa-digits", "MGFA, Table 2, right", (_MGFA_DIGITS,)),
    Study("mgfa-single-source", "MGFA, Table 3", _MGFA_SINGLE),
    Study("mgfa-ablation", "MGFA, Table 4, and the sampled loss", (_MGFA_ABLATION,)),
    Study("mgfa-overhead", "MGFA, Table 5", notebooks=_OVERHEAD),
    Study("mgfa-gamma", "MGFA, Fig. 3", (_MGFA_GAMMA,)),
    Study("mgfa-figures", "MGFA, Figs. 1, 2, 4 and 5", (_MGFA_FIGURES,), (_INVERSION,)),
]
_PAPER_TABLES = tuple(table for study in _PAPERS for table in study.tables)
_PAPER_NOTEBOOKS = tuple(notebook for study in _PAPERS for notebook in study.notebooks)
STUDIES = {
    study.name: study
    for study in [
        Study("demo", "Both methods on four digit domains", (_DEMO,), _DEMO_FIGURES, hint=_DEMO_HINT),
        Study("demo-full", "Every kind of table and figure, on the demo", _DEMO_FULL, _DEMO_NOTEBOOKS),
        Study("pacs-small", "Both methods and the recipe on PACS, reduced", (_PACS_SMALL,)),
        *_PAPERS,
        Study("papers", "All of both papers", _PAPER_TABLES, _PAPER_NOTEBOOKS),
        Study("beyond", "The recipe against both methods", _BEYOND),
        Study("mgfa-batch-norm", "MGFA with and without batch norm; needs data", _BATCH_NORM),
        Study("recipe-search", "The recipe's candidates; needs data", (_SEARCH,)),
    ]
}


def get_training_counts(data: str | None) -> dict[str, int]:
    """Each domain's training image count. A table without data is counted as three domains of unknown size."""
    if data in BENCHMARKS:
        return {domain: counts[0] for domain, counts in BENCHMARKS[data].counts.items()}
    return dict.fromkeys("abcd", 810) if data == "demo" else dict.fromkeys("abc", 0)


def find_study(name: str | Path | Study, files: Sequence[str | Path] = ()) -> Study:
    """A study from `STUDIES` or from a TOML file. `files` are included first."""
    if not isinstance(name, Study) and (path := Path(name).expanduser()).suffix.lower() == ".toml":
        if not path.is_file():
            raise InputError(f"the study file {path} does not exist")
        return read_study(path, files)
    include_files(files)
    if isinstance(name, Study):
        return name
    return STUDIES[validate_choice("study (or give a .toml file)", str(name), STUDIES)]
