"""Comparisons with golden values produced by the original authors' code."""

import numpy as np
import pytest
import torch

import fourierdg as fdg


def load_golden(data_directory, name):
    arrays = np.load(data_directory / "golden" / f"{name}.npz")
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


@pytest.mark.parametrize("name", ["sam_mix_even", "sam_mix_odd"])
def test_semantic_mixup_matches_reference_implementation(external_data_directory, name):
    golden = load_golden(external_data_directory, name)

    def concatenate_pair(prefix):
        return torch.cat([golden[f"{prefix}a"], golden[f"{prefix}b"]])

    x = concatenate_pair("").permute(0, 3, 1, 2) / 255
    y = concatenate_pair("label_")
    domain = concatenate_pair("domain_")
    mixed, soft_labels = fdg.SemanticMixup(7)(x, y, domain, torch.arange(16).roll(8), golden["lam"].repeat(2))
    assert (mixed.permute(0, 2, 3, 1) * 255 - concatenate_pair("mixed_")).abs().max() <= 1.5
    torch.testing.assert_close(soft_labels, concatenate_pair("soft_").float())


def test_bound_and_statistics_match_isda(external_data_directory):
    golden = load_golden(external_data_directory, "upper_bound")
    head = torch.nn.Linear(24, 5).double()
    head.load_state_dict({"weight": golden["weight"], "bias": golden["bias"]})
    criterion = fdg.MGFALoss(5, 24)
    for step in range(6):
        features = golden["features"][step].clone().requires_grad_()
        loss = criterion(features, head, golden["labels"][step], float(golden["gamma"][step]))
        gradients = torch.autograd.grad(loss, [features, head.weight, head.bias])
        values = [loss, criterion.stats.mean, criterion.stats.covariance, *gradients]
        names = ["loss", "mean", "covariance", "grad_features", "grad_weight", "grad_bias"]
        for name, actual in zip(names, values, strict=True):
            torch.testing.assert_close(actual, golden[name][step], rtol=1e-9, atol=1e-10)
