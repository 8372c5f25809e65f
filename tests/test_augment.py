"""Each augmentation matches torchvision's."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms
from torchvision.transforms import functional as TF
from torchvision.transforms.autoaugment import _apply_op

from fourierdg.methods.augment import (
    Augmentation,
    compute_blend_weights,
    crop_and_flip,
    jitter_colours,
    rgb_to_grayscale,
    sample_crop_boxes,
)
from fourierdg.methods.trivial_augment import OPERATIONS, apply_trivial_augment

seeds = st.integers(0, 999).map(torch.manual_seed)
factors = st.floats(0.5, 1.5)


@given(seeds, st.integers(0, 5), st.integers(0, 5), st.integers(8, 15), st.integers(8, 15), st.booleans())
def test_crop_and_flip_matches_torchvision(_, left, top, width, height, flip):
    x = torch.rand(1, 3, 20, 20)
    expected = TF.resized_crop(x, top, left, height, width, [20, 20])
    actual = crop_and_flip(x, torch.tensor([[left, top, width, height]]) / 20, torch.tensor([float(flip)]))
    torch.testing.assert_close(actual, TF.hflip(expected) if flip else expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("shape", [(227, 227), (300, 200), (100, 600)])
def test_crops_follow_torchvisions_distribution(shape):
    torch.manual_seed(0)
    image = Image.new("1", shape)
    expected = np.array([transforms.RandomResizedCrop.get_params(image, (0.8, 1), (3 / 4, 4 / 3)) for _ in range(1000)])
    actual = (sample_crop_boxes(np.tile(shape, (1000, 1)), 0.8, np.random.default_rng(0)) * np.tile(shape, 2)).round()
    for column, expected_column in enumerate([1, 0, 3, 2]):  # torchvision's order is top, left, height, width
        assert ks_2samp(actual[:, column], expected[:, expected_column], method="asymp").pvalue > 0.001


@given(seeds, st.permutations(range(4)), factors, factors, factors, st.floats(-0.5, 0.5))
def test_colour_jitter_matches_torchvision_in_any_order(_, order, brightness, contrast, saturation, hue):
    expected = x = torch.rand(1, 3, 8, 8)
    x[..., 0] = 0.5  # grey pixels have no hue
    adjustments = [
        (TF.adjust_brightness, brightness),
        (TF.adjust_contrast, contrast),
        (TF.adjust_saturation, saturation),
        (TF.adjust_hue, hue),
    ]
    for index in order:
        adjust, amount = adjustments[index]
        expected = adjust(expected, amount)
    weights = compute_blend_weights(np.array([[brightness, contrast, saturation]]), np.array([order]))
    actual = jitter_colours(x, torch.tensor(weights).float(), torch.tensor([hue]))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_greyscale_conversion_and_flip_and_greyscale_probabilities():
    x = torch.rand(2, 3, 4, 4)
    torch.testing.assert_close(rgb_to_grayscale(x), TF.rgb_to_grayscale(x))
    augmentation = Augmentation(flip=True, greyscale=0.1)
    pixels = torch.tensor([[255, 0, 0], [0, 0, 0]] * 2, dtype=torch.uint8)
    parameters = augmentation.sample_parameters(np.full((4000, 2), 2), np.random.default_rng(0))
    result = augmentation.apply(pixels.view(1, 2, 2, 3).expand(4000, -1, -1, -1), torch.from_numpy(parameters))
    assert (result[:, 0, 0, 1] > 0.1).float().mean() == pytest.approx(0.5, abs=0.03)
    assert (result[:, 1].sum((1, 2)) > 0.1).float().mean() == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("level", [-23, 7])
def test_trivial_augment_matches_torchvision(name, level):
    torch.manual_seed(0)
    image = (20 + 200 * torch.rand(3, 224, 224) ** 2).byte()
    magnitudes, signed = transforms.TrivialAugmentWide()._augmentation_space(31)[name]
    sign = -1 if signed and level < 0 else 1
    magnitude = sign * float(magnitudes[abs(level)]) if magnitudes.dim() else 0.0
    expected = _apply_op(image, name, magnitude, transforms.InterpolationMode.NEAREST, None)
    operation = torch.tensor([OPERATIONS.index(name)])
    actual = apply_trivial_augment(image[None] / 255, operation, torch.tensor([level / 30]))[0]
    assert ((actual * 255 - expected).abs() > 2).float().mean() < 0.002  # torchvision truncates to 8 bits twice
