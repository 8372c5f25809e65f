"""DomainBed's random hyperparameter search, with the ranges and the sampling order of its commit 7df6f06.

A part that has no ranges here keeps its settings. A `grid` over them is combined with every sample.
"""

from collections.abc import Callable, Sequence
from typing import Any

from numpy.random import RandomState

from fourierdg.methods.base import Part
from fourierdg.methods.baselines import Coral, Mixup
from fourierdg.methods.dann import Dann
from fourierdg.methods.risks import GroupDro, Irm, Vrex
from fourierdg.methods.rsc import Rsc
from fourierdg.training.splits import create_domainbed_rng


def _sample_log(rng: RandomState, low: float, high: float, base: int = 10) -> float:
    """A log-uniform sample from `base ** low` to `base ** high`."""
    return float(base ** rng.uniform(low, high))


def _sample_learning_rate(rng: RandomState, small: bool) -> float:
    return _sample_log(rng, -4.5, -2.5) if small else _sample_log(rng, -5, -3.5)


def _sample_weight_decay(rng: RandomState, small: bool) -> float:
    return 0.0 if small else _sample_log(rng, -6, -2)


def _sample_common(rng: RandomState, small: bool) -> dict[str, Any]:
    dropout = float(rng.choice([0, 0.1, 0.5]))
    return {
        "feature_dropout": 0.0 if small else dropout,
        "lr": _sample_learning_rate(rng, small),
        "batch_size": int(_sample_log(rng, 3, 9 if small else 5.5, base=2)),
        "weight_decay": _sample_weight_decay(rng, small),
    }


def _sample_dann(rng: RandomState, small: bool) -> dict[str, Any]:
    settings = {
        "lr": _sample_learning_rate(rng, small),
        "dann_lr": _sample_learning_rate(rng, small),
        "weight_decay": _sample_weight_decay(rng, small),
        "dann_weight": _sample_log(rng, -2, 2),
        "dann_weight_decay": _sample_log(rng, -6, -2),
        "dann_turns": int(_sample_log(rng, 0, 3, base=2)),
    }
    rng.uniform()  # the gradient penalty's weight; that commit's penalty has zero gradient, so it stays off
    return settings | {
        "momentum": float(rng.choice([0, 0.5])),
        "dann_width": int(_sample_log(rng, 6, 10, base=2)),
        "dann_depth": int(rng.choice([3, 4, 5])),
        "dann_dropout": float(rng.choice([0, 0.1, 0.5])),
    }


_PART_SAMPLERS: dict[type[Part], Callable[[RandomState, bool], dict[str, Any]]] = {
    Dann: _sample_dann,
    Rsc: lambda rng, _: {"rsc_features": rng.uniform(0, 0.5), "rsc_batch": rng.uniform(0, 0.5)},
    Irm: lambda rng, _: {"irm_weight": _sample_log(rng, -1, 5), "irm_after": int(_sample_log(rng, 0, 4))},
    Vrex: lambda rng, _: {"vrex_weight": _sample_log(rng, -1, 5), "vrex_after": int(_sample_log(rng, 0, 4))},
    GroupDro: lambda rng, _: {"groupdro_eta": _sample_log(rng, -3, -1)},
    Coral: lambda rng, _: {"coral_weight": 4 * _sample_log(rng, -1, 1)},  # our loss is ¼ of DomainBed's
    Mixup: lambda rng, _: {"mixup_alpha": 0.1},  # its range there has one value
}


def sample_hyperparameters(parts: Sequence[type[Part]], small: bool, hparams_seed: int, seed: int) -> dict[str, Any]:
    """Sample number `hparams_seed`, counted from 1, for a method's parts. `small` selects the small-image ranges."""
    rng = create_domainbed_rng(hparams_seed, seed)
    settings = _sample_common(rng, small)
    for part in parts:
        if part in _PART_SAMPLERS:
            settings |= _PART_SAMPLERS[part](rng, small)
    return settings
