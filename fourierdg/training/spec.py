"""The run configuration, which has everything that decides a result, and the protocols that supply its defaults."""

import functools
import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from fourierdg.errors import InputError, format_validation_error
from fourierdg.methods.base import Fraction, Part, Positive, Weight
from fourierdg.methods.registry import Method
from fourierdg.models.backbones import CONVNETS, resolve_backbone_settings
from fourierdg.validation import validate_choice


class RunConfig(BaseModel):
    """One run, with its parts' settings as extra fields. Without `target` and `source`, it trains on all domains."""

    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False, coerce_numbers_to_str=True)

    dataset: str
    method: str
    backbone: str
    weights: str = "pretrained"  # or "random", or "file:" and a file's hash, or a module's "given" ones
    target: str | None = None
    source: str | None = None  # train on this domain alone, and evaluate on all the others
    holdout: str | None = None  # a further held-out domain, for leave-one-out selection
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    epochs: Annotated[int, Field(ge=1, le=100_000)]
    steps: Annotated[int, Field(ge=1, le=10_000_000)] | None = None  # a length in steps, which then decides `epochs`
    score_every: Annotated[int, Field(ge=1, le=100_000)] | None = None  # with `steps`, the steps in an epoch
    batch_size: Annotated[int, Field(ge=1)]
    per_domain: bool = False  # a batch is `batch_size` images from each source, sampled with replacement
    lr: Positive
    backbone_lr: Weight | None = None  # by default `lr`; 0 freezes the backbone, for a linear probe
    freeze_bn: bool = False  # batch norm keeps its initial statistics; its affine parameters are trained
    feature_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9  # Adam's β₁
    adam_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    nesterov: bool = False
    weight_decay: Weight = 5e-4
    clip: Weight = 0.0  # the maximum norm of the whole gradient; 0 disables clipping
    schedule: Literal["step", "cosine", "constant"] = "step"
    lr_steps: tuple[Fraction, ...] = (0.8,)  # ×0.1 after these fractions of the run
    warmup: Fraction = 0.0  # the fraction of the steps over which the learning rate rises from zero
    image_size: Annotated[int, Field(ge=16, le=1024)]
    crop: Annotated[float, Field(gt=0, le=1)] = 1.0
    flip: bool = False
    jitter: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    greyscale: Fraction = 0.0
    data_split: Literal["own", "domainbed"] = "own"  # the dataset's, or DomainBed's 80/20 for the run's seed
    select_by: Literal["accuracy", "balanced_accuracy", "domain_mean"] = "accuracy"
    precision: Literal["auto", "float32", "bf16", "fp16"] = "auto"
    zeta_rank: Annotated[int, Field(ge=0)] = 10  # 0 skips ζ


def get_split_arguments(config: RunConfig) -> tuple[str | None, str | None, str | None, int | None]:
    """Return the `target`, `source`, `holdout` and `split_seed` of the run's `DomainSplit`."""
    return config.target, config.source, config.holdout, config.seed if config.data_split == "domainbed" else None


_PHOTOS = {"lr": 0.001, "crop": 0.8, "flip": True, "jitter": 0.4}
_DIGITS = {"backbone": "convnet", "lr": 0.05}
_SAM = {"epochs": 50, "batch_size": 16, "nesterov": True}
_BEST = {"epochs": 64, "nesterov": True, "schedule": "cosine", "warmup": 0.05, "consistency.teacher_momentum": 0.999}
_DOMAINBED = {
    "optimizer": "adam",
    "weight_decay": 0.0,
    "schedule": "constant",
    "per_domain": True,
    "data_split": "domainbed",
    "select_by": "domain_mean",
    "coral.coral_means": True,
    "coral.coral_weight": 4.0,
    "irm.irm_first_weight": 1.0,
    "irm.irm_weight": 100.0,
    "vrex.vrex_first_weight": 1.0,
    "vrex.vrex_weight": 10.0,
    "dann.momentum": 0.5,
    "dann.adam_beta2": 0.9,
}
_DOMAINBED_PHOTOS = _PHOTOS | {"backbone": "resnet50", "freeze_bn": True, "crop": 0.7, "jitter": 0.3, "greyscale": 0.1}

# `<protocol>-<variant>` replaces a protocol for some datasets. A key `<part>.<setting>` applies only with that part.
PROTOCOLS: dict[str, dict[str, Any]] = {
    "sam": _PHOTOS | _SAM | {"backbone": "resnet50"},
    "sam-office-home": _PHOTOS | _SAM | {"backbone": "resnet18", "consistency.beta": 200.0, "fourier_mixing.eta": 0.2},
    "sam-digits": _DIGITS | _SAM | {"batch_size": 128, "lr_steps": (0.4, 0.8)},
    "mgfa": _PHOTOS | {"backbone": "resnet18", "epochs": 100, "batch_size": 128, "greyscale": 0.1},
    "mgfa-digits": _DIGITS | {"epochs": 100, "batch_size": 126, "lr_steps": (0.2, 0.4, 0.6, 0.8)},
    "best": _PHOTOS | _BEST | {"backbone": "resnet18", "batch_size": 64, "lr": 0.002, "greyscale": 0.1},
    "best-digits": _DIGITS | _BEST | {"batch_size": 32, "lr": 0.02, "clip": 1.0},
    "domainbed": _DOMAINBED | _DOMAINBED_PHOTOS | {"steps": 4801, "score_every": 300, "batch_size": 32, "lr": 5e-5},
    "domainbed-digits": _DOMAINBED | _DIGITS | {"steps": 5001, "score_every": 100, "batch_size": 64, "lr": 1e-3},
}
DEFAULT_PROTOCOL = "sam"  # for every method, alone or in a comparison
_DIGITS_DATASETS = ("digits_dg", "demo")
_DEMO = {"backbone": "convnet_bn", "epochs": 6, "lr_steps": (0.8,), "feature_augmentation.gamma0": 0.5}
# These override any protocol: by dataset and the unit of the protocol's length, and by backbone.
_DATASET_OVERRIDES: dict[tuple[str, str], dict[str, Any]] = {
    ("demo", "epochs"): _DEMO | {"batch_size": 32, "lr": 0.02},
    ("demo", "steps"): _DEMO | {"steps": 401, "score_every": 50, "batch_size": 16, "lr": 1e-3},
}
_BACKBONE_OVERRIDES: dict[str | None, dict[str, Any]] = {"alexnet": {"feature_augmentation.diagonal": True}}


def uses_digits_protocol(dataset: str, backbone: str | None) -> bool:
    """Return whether a run uses its protocol's variant for small images."""
    return backbone in CONVNETS or dataset in _DIGITS_DATASETS


def get_protocol_settings(protocol: str, dataset: str, backbone: str | None) -> dict[str, Any]:
    """Return the settings of a protocol's variant for `dataset` and `backbone`."""
    validate_choice("protocol", protocol, PROTOCOLS)
    variant = "digits" if uses_digits_protocol(dataset, backbone) else dataset.replace("_", "-")
    settings = PROTOCOLS.get(f"{protocol}-{variant}", PROTOCOLS[protocol])
    unit = "steps" if "steps" in settings else "epochs"
    return settings | _DATASET_OVERRIDES.get((dataset, unit), {}) | _BACKBONE_OVERRIDES.get(backbone, {})


def _create_settings_model(part: type[Part]) -> type[BaseModel]:
    fields: dict[str, Any] = {key: (annotation, None) for key, (annotation, _) in part.settings().items()}
    if reserved := fields.keys() & {*RunConfig.model_fields, "protocol", *dir(Part)}:
        raise InputError(f"{part.__name__} has a setting {min(reserved)!r}, a name that the trainer uses; rename it")
    return create_model(part.__name__, __config__=ConfigDict(allow_inf_nan=False), **fields)


_get_settings_model: Callable[..., type[BaseModel]] = functools.cache(_create_settings_model)


def get_setting_names(parts: tuple[type[Part], ...]) -> list[str]:
    """Return the settings that a method with these parts accepts."""
    names = [key for key in RunConfig.model_fields if key not in ("dataset", "method")]
    names += [key for part in parts for key in _get_settings_model(part).model_fields]
    return list(dict.fromkeys(names))


def get_default_settings(parts: tuple[type[Part], ...]) -> dict[str, Any]:
    """Return the defaults of the trainer's optional settings, and of these parts' settings."""
    defaults = {key: field.default for key, field in RunConfig.model_fields.items() if not field.is_required()}
    return defaults | {key: default for part in parts for key, (_, default) in part.settings().items()}


def _resolve_part_settings(part: type[Part], settings: dict[str, Any], protocol: dict[str, Any]) -> dict[str, Any]:
    model = _get_settings_model(part)
    values = {}
    for key in model.model_fields:
        owner: Any = next(base for base in part.__mro__ if key in vars(base))  # the class that defines its default
        is_built_in = owner.__module__.startswith("fourierdg.") and issubclass(owner, Part)
        default = protocol.get(f"{owner.name}.{key}", getattr(part, key)) if is_built_in else getattr(part, key)
        values[key] = settings.get(key, default)
    return model(**values).model_dump()


def merge_settings(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `base | overrides`, where a length in `overrides` replaces that of `base` in either unit."""
    replaced = ["steps", "score_every"] if "epochs" in overrides else ["epochs"] if "steps" in overrides else []
    return {key: value for key, value in base.items() if key not in replaced} | overrides


def _resolve_length(values: dict[str, Any], settings: dict[str, Any]) -> RunConfig:
    """Validate `values`. A length in `settings`, in epochs or in steps, replaces the protocol's in either unit."""
    if "epochs" in settings and "steps" in settings:
        raise InputError("give a run's length in epochs or in steps, and not in both")
    if "epochs" in settings or "steps" not in values:
        if "score_every" in settings:
            raise InputError("score_every needs a length in steps; a run in epochs is evaluated after each epoch")
        return RunConfig.model_validate(values | {"steps": None, "score_every": None})
    config = RunConfig.model_validate(values | {"epochs": 1})
    assert config.steps
    interval = min(config.score_every or math.ceil(config.steps / 10), config.steps)
    return RunConfig.model_validate(values | {"score_every": interval, "epochs": math.ceil(config.steps / interval)})


def create_run_config(dataset: str, method: Method, protocol: str | None = None, **settings: Any) -> RunConfig:
    """Validate `settings`, ignoring None. They override the method's, then the protocol's, then the defaults."""
    settings = method.overrides | {key: value for key, value in settings.items() if value is not None}
    for key in settings:
        validate_choice("setting", key, get_setting_names(method.parts))
    defaults = get_protocol_settings(protocol or DEFAULT_PROTOCOL, dataset, settings.get("backbone"))
    for part in method.parts:
        for key in RunConfig.model_fields:
            if part.__module__.startswith("fourierdg.") and f"{part.name}.{key}" in defaults:
                defaults[key] = defaults[f"{part.name}.{key}"]
    values = {key: value for key, value in (defaults | settings).items() if key in RunConfig.model_fields}
    values |= resolve_backbone_settings(str(values["backbone"]), values.get("image_size"), values.get("weights"))
    try:
        for part in method.parts:
            for key, value in _resolve_part_settings(part, settings, defaults).items():
                if values.setdefault(key, value) != value:
                    raise InputError(f"two parts of {method.name} need different values of {key!r}; rename one")
        return _resolve_length(values | {"dataset": dataset, "method": method.name}, settings)
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from None
