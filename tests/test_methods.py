"""Properties of the public functions."""

import os
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from replay import replay_on_the_cpu
from torch.autograd import gradcheck
from torch.nn import functional as F
from trainers import train_model

import fourierdg as fdg
from fourierdg.benchmark.baseline import GatheredLoss, mix_pair_numpy
from fourierdg.methods.sam import POLICIES
from fourierdg.methods.swad import find_swad_interval
from fourierdg.methods.upper_bound import compute_logit_variances, sampled_loss

IMAGE_SIZES = st.integers(1, 17)
SEEDS = st.integers(0, 999).map(torch.manual_seed)


@given(SEEDS, IMAGE_SIZES, IMAGE_SIZES)
def test_round_trip_and_zero_lambda(_, height, width):
    x, other = torch.rand(2, 2, 3, height, width)
    torch.testing.assert_close(fdg.compose(*fdg.decompose(x)), x)
    torch.testing.assert_close(fdg.fourier_mix(x, other, 0.0, 0.0), x)
    mixed, soft_labels = fdg.SemanticMixup(2, eta=0)(x, torch.tensor([0, 1]), torch.tensor([0, 0]))
    torch.testing.assert_close((mixed, soft_labels), (x, torch.eye(2)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_functions_preserve_dtype(dtype):
    x = torch.rand(4, 3, 9, 8).to(dtype)
    y = torch.tensor([0, 1, 0, 1])
    flat = x.flatten(1)
    results = [
        *fdg.decompose(x),
        fdg.compose(x, x),
        fdg.fourier_mix(x, x.flip(0), torch.rand(4), 0.3),
        *fdg.SemanticMixup(2)(x, y, y),
        fdg.consistency_loss(flat, flat.flip(0)),
        fdg.subspace_similarity(flat, flat, 2),
    ]
    assert {result.dtype for result in results} == {dtype}


def test_gradients_match_finite_differences():
    torch.manual_seed(0)
    x = 0.4 + 0.2 * torch.rand(2, 1, 5, 3, dtype=torch.float64)
    other = 0.4 + 0.2 * torch.rand(2, 1, 5, 3, dtype=torch.float64)
    weights = torch.tensor([0.2, 0.1], dtype=torch.float64)
    assert gradcheck(fdg.fourier_mix, [tensor.clone().requires_grad_() for tensor in (x, other, weights, weights / 4)])
    assert gradcheck(lambda x: fdg.compose(*fdg.decompose(x)), x.clone().requires_grad_())
    a, b = torch.randn(2, 9, 4, dtype=torch.float64)
    assert gradcheck(lambda a: fdg.consistency_loss(a, b), a.clone().requires_grad_())
    assert gradcheck(lambda a: fdg.subspace_similarity(a, b, 2), a.clone().requires_grad_())
    y = torch.arange(9) % 3

    def compute_seeded_loss(stats, weight):
        torch.manual_seed(0)  # every evaluation by gradcheck must sample the same noise
        return sampled_loss(a @ weight.T, weight, stats, y, gamma=1.0, samples=3)

    for diagonal in (False, True):
        stats = fdg.ClassCovariance(3, 4, diagonal).double()
        stats.update(a, y)
        weight = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
        assert gradcheck(partial(compute_logit_variances, stats), weight)
        assert gradcheck(partial(compute_seeded_loss, stats), weight, atol=1e-3)


def test_zero_image_has_finite_gradient():
    x = torch.zeros(1, 3, 8, 8, requires_grad=True)
    fdg.fourier_mix(x, torch.rand(1, 3, 8, 8), 0.5, 0.5).sum().backward()
    assert x.grad.isfinite().all()


def test_ablation_policies_match_table_v():
    assert list(POLICIES["A"][0]) == [1, 1] and list(POLICIES["D"][1]) == [0, 0] and list(POLICIES["H"][3]) == [1, 1]
    assert all((torch.tensor(POLICIES[name]) != torch.tensor(POLICIES["sam"])).sum() == 1 for name in "ABCDEFGH")


@given(SEEDS, st.lists(st.integers(1, 12), min_size=1, max_size=8), st.sampled_from([0, 1000]), st.booleans())
def test_online_covariance_matches_direct_computation(_, sizes, offset, diagonal):
    features = torch.randn(sum(sizes), 5) + offset
    y = torch.randint(3, (sum(sizes),))
    stats = fdg.ClassCovariance(4, 5, diagonal)  # class 3 has no samples
    for batch in zip(features.split(sizes), y.split(sizes), strict=True):
        with torch.autocast("cpu", torch.bfloat16):
            stats.update(*batch)
    for label in range(4):
        class_features = features[y == label].double() if (y == label).any() else torch.zeros(1, 5).double()
        covariance = class_features.T.cov(correction=0)
        expected = covariance.diagonal() if diagonal else covariance
        torch.testing.assert_close(stats.mean[label].double(), class_features.mean(0), rtol=1e-6, atol=1e-5)
        torch.testing.assert_close(stats.covariance[label].double(), expected, rtol=0, atol=2e-3)


@given(SEEDS, st.floats(0.2, 3), st.booleans())
def test_bound_exceeds_sampled_loss_and_equals_cross_entropy_at_zero_gamma(_, gamma, diagonal):
    features = 2 * torch.randn(16, 12)  # 4 samples per class, so the covariances are singular
    y = torch.arange(16) % 4
    head = torch.nn.Linear(12, 4)
    criterion = fdg.MGFALoss(4, 12, diagonal)
    bound = criterion(features, head, y, gamma)
    assert bound >= sampled_loss(head(features), head.weight, criterion.stats, y, gamma, 4000)
    torch.testing.assert_close(criterion.eval()(features, head, y, 0.0), F.cross_entropy(head(features), y))
    assert criterion.stats.count.sum() == 16  # evaluation mode doesn't update the statistics


def test_diagonal_form_matches_full_form_without_correlations():
    full = fdg.ClassCovariance(3, 5)
    diagonal = fdg.ClassCovariance(3, 5, diagonal=True)
    weight = torch.randn(3, 5)
    diagonal.update(torch.randn(12, 5), torch.arange(12) % 3)
    full.load_state_dict(diagonal.state_dict() | {"scatter": diagonal.scatter.diag_embed()})
    torch.testing.assert_close(compute_logit_variances(diagonal, weight), compute_logit_variances(full, weight))


def test_soft_labels_weight_the_bounds():
    features = torch.randn(12, 5)
    y = torch.arange(12) % 3
    head = torch.nn.Linear(5, 3)
    criterion = fdg.MGFALoss(3, 5)
    first_loss = criterion(features, head, y, 1.0)
    second_loss = criterion.eval()(features, head, y.roll(1), 1.0)
    soft_labels = 0.7 * F.one_hot(y) + 0.3 * F.one_hot(y.roll(1))
    torch.testing.assert_close(criterion(features, head, y, 1.0, soft_labels), 0.7 * first_loss + 0.3 * second_loss)


def test_loss_skips_overflowed_batch_and_allows_two_forwards_per_backward():
    head = torch.nn.Linear(5, 3)
    criterion = fdg.MGFALoss(3, 5)
    y = torch.arange(6) % 3
    criterion(torch.full((6, 5), torch.inf), head, y, 1.0)
    sum(criterion(torch.randn(6, 5), head, y, 1.0) for _ in range(2)).backward()
    assert head.weight.grad.isfinite().all() and criterion.stats.count.sum() == 12


def create_under_half_default_dtype(criterion):
    torch.set_default_dtype(torch.bfloat16)  # as Lightning does while it builds a module
    try:
        created = fdg.MGFALoss(3, 5, criterion.stats.diagonal)
    finally:
        torch.set_default_dtype(torch.float32)
    created.load_state_dict(criterion.state_dict())
    return created


@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize(
    "convert",
    [
        torch.nn.Module.half,
        torch.nn.Module.bfloat16,
        lambda criterion: criterion.type(torch.float16),
        lambda criterion: torch.nn.Sequential(criterion).to("cpu", torch.bfloat16)[0],
        create_under_half_default_dtype,
    ],
)
def test_half_precision_casts_leave_the_statistics_exact(convert, diagonal):
    torch.manual_seed(0)
    batches = (3 * torch.randn(20, 9, 5) + 7).bfloat16()
    y = torch.arange(9) % 3
    head = torch.nn.Linear(5, 3).bfloat16()
    expected = fdg.ClassCovariance(3, 5, diagonal)
    criterion = fdg.MGFALoss(3, 5, diagonal)
    for features in batches:
        expected.update(features, y)
        criterion = convert(criterion)
        assert criterion(features, head, y, 1.0).isfinite()
    torch.testing.assert_close(criterion.stats.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_statistics_assigned_in_half_precision_are_updated_in_float32():
    stats = fdg.ClassCovariance(2, 3)
    stats.load_state_dict(
        stats.state_dict() | {"mean": stats.mean.half(), "scatter": stats.scatter.half()}, assign=True
    )
    stats.update(torch.tensor([[300.0] * 3, [-300.0] * 3]), torch.tensor([1, 1]))
    assert (stats.covariance[1] == 90_000).all()  # above float16's maximum


@pytest.mark.parametrize(("low", "high"), [(-1, 1), (0, 255)])
def test_mixing_rejects_images_outside_the_pixel_range(low, high):
    pixels = torch.linspace(0, 1, 120).view(2, 3, 4, 5)
    scaled = low + (high - low) * pixels
    y = torch.arange(2)
    for function, *arguments in [
        (fdg.fourier_mix, scaled, pixels),
        (fdg.fourier_mix, pixels, scaled.bfloat16()),
        (fdg.SemanticMixup(2), scaled, y, y),
    ]:
        with pytest.raises(fdg.InputError, match=f"from {low} to {high}; normalise after mixing"):
            function(*arguments)
    overshooting = 1.2 * pixels - 0.1  # as after bicubic resizing
    torch.testing.assert_close(fdg.fourier_mix(overshooting, pixels, 0.0), overshooting.clamp(0, 1))


def test_a_users_part_that_mixes_is_checked_and_still_captured(tiny_dataset_directory, monkeypatch):
    class Restyle(fdg.Part):
        offset: float = 0.0

        def views(self, batch):
            return batch.replace(images=fdg.fourier_mix(batch.images - self.offset, batch.images.flip(0)))

    replay_on_the_cpu(monkeypatch)
    trainer = train_model(Restyle, tiny_dataset_directory, engine="captured", epochs=1)
    assert "captured" in trainer.executor.name
    with pytest.raises(fdg.InputError, match="normalise after mixing"):
        train_model(Restyle(offset=0.5), tiny_dataset_directory, engine="captured", epochs=1)


@pytest.mark.parametrize(
    ("tail", "expected_last"),
    [
        ([], 3),
        ([9], 3),
        ([9, 9, 9], 3),
        ([9, 9, 1], 6),
        ([9, 1, 9, 9], 5),
        ([9, 9, 9, 9, 1], 3),
    ],
)
def test_swad_interval_never_ends_above_its_threshold(tail, expected_last):
    assert find_swad_interval([4, 1, 1, 1, *tail], 2, 4, 1.5) == (1, expected_last, 1.5)


def test_covariances_exceeding_memory_raise():
    with pytest.raises(ValueError, match="diagonal"):
        fdg.MGFALoss(20_000, 4096)


def test_benchmark_baseline_matches_library():
    torch.manual_seed(0)
    x = torch.rand(2, 3, 9, 9, dtype=torch.float64)
    lam = torch.full((2,), 0.25)
    partner = torch.tensor([1, 0])
    for domain, label in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        mixed, soft_labels = fdg.SemanticMixup(2)(x, torch.tensor([0, label]), torch.tensor([0, domain]), partner, lam)
        baseline_images, partner_weight = mix_pair_numpy(*x.permute(0, 2, 3, 1).numpy(), not domain, not label, 0.25)
        baseline_mixed = torch.stack([torch.from_numpy(image) for image in baseline_images]).permute(0, 3, 1, 2)
        torch.testing.assert_close(baseline_mixed, mixed)
        assert soft_labels[0, 1] == partner_weight * label
    head = torch.nn.Linear(6, 3)
    baseline_criterion = GatheredLoss(3, 6, torch.device("cpu"))
    criterion = fdg.MGFALoss(3, 6)
    for features, y in zip(torch.randn(3, 9, 6), torch.randint(3, (3, 9)), strict=True):
        torch.testing.assert_close(baseline_criterion(features, head, y, 1.5), criterion(features, head, y, 1.5))


def test_losses_and_mixing_use_no_linux_only_functions(monkeypatch):
    for name in ("sysconf", "pread", "pwrite", "sched_getaffinity"):
        monkeypatch.delattr(os, name)
    x = torch.rand(4, 3, 8, 8)
    y = torch.arange(4) % 2
    head = torch.nn.Linear(192, 2)
    mixed, soft_labels = fdg.SemanticMixup(2)(x, y, y)
    logits = head(mixed.flatten(1))
    loss = fdg.MGFALoss(2, 192)(mixed.flatten(1), head, y, 1.0, soft_labels)
    loss += fdg.consistency_loss(logits, logits.roll(1, 0))
    assert 0 < loss < 100
