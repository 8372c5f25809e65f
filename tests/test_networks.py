"""Backbones: their weights, their precision, and the faster equivalents of their layers."""

import argparse
import os

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn
from trainers import create_trainer

import fourierdg as fdg
from fourierdg.models.layers import (
    BlockConv,
    fold_batch_norm,
    get_forward_hooks,
    inspect_backbone,
    pool_before_relu,
    reset_parameters,
    use_block_convolution,
)
from fourierdg.models.network import Network


def compute_gradients(network, precision, images):
    network.precision = precision
    loss = nn.functional.cross_entropy(network(images)[1], torch.arange(len(images)) % 2)
    names, parameters = zip(*network.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    "norm",
    [
        nn.BatchNorm2d(16),
        nn.GroupNorm(1, 16),
        nn.GroupNorm(4, 16),
        nn.InstanceNorm2d(16, affine=True),
        nn.LocalResponseNorm(5),
        ChannelsLast(nn.LayerNorm(16)),
        ChannelsLast(nn.RMSNorm(16)),
        timm.layers.LayerNorm2d(16),
        timm.layers.RmsNorm2d(16),
        timm.layers.GroupNormAct(16, 4),
    ],
    ids=str,
)
def test_norm_gradients_in_bf16_match_float32(norm):
    torch.manual_seed(0)
    network = Network("convnet", 2, 16)
    network.body = nn.Sequential(
        nn.Conv2d(3, 16, 3, bias=False), norm, nn.Conv2d(16, 64, 1), nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )
    images = torch.rand(4, 3, 64, 64) * torch.rand(4, 3, 1, 1)
    expected = compute_gradients(network, "float32", images)
    actual = compute_gradients(network, "bf16", images)
    assert max((actual[name] - expected[name]).norm() / expected[name].norm() for name in expected) < 0.05


def test_cpu_uses_float32_if_feature_maps_are_narrower_than_padding(tiny_dataset_directory):
    precisions = [
        create_trainer("erm", tiny_dataset_directory, backbone="resnet18", precision="bf16", image_size=size).precision
        for size in (16, 64)
    ]
    assert precisions == ["float32", "bf16"]


def test_the_convnet_is_initialised_by_fan_in():
    torch.manual_seed(0)
    assert Network("convnet", 10, 32).body[0].weight.std().item() == pytest.approx((2 / 27) ** 0.5, rel=0.05)


def test_optimized_stem_has_the_same_features_and_gradient():
    network = Network("resnet18", 3, 32).double()
    images = torch.rand(4, 3, 32, 32).double()

    def compute_features_and_gradient():
        features = network.body(images)
        return features, torch.autograd.grad(features.square().sum(), network.body.conv1.weight)

    expected = compute_features_and_gradient()
    use_block_convolution(network)
    pool_before_relu(network.body)
    assert type(network.body.conv1) is BlockConv and type(network.body.act1) is nn.MaxPool2d
    torch.testing.assert_close(compute_features_and_gradient(), expected)


@pytest.mark.parametrize(("backbone", "pair_count"), [("resnet18", 20), ("convnet_bn", 4), ("convnet", 0)])
def test_batch_norm_folding_preserves_outputs_and_is_undone(backbone, pair_count):
    network = Network(backbone, 3, 32)
    images = torch.rand(8, 3, 32, 32)
    network(images)
    network.get_stages()[0].register_forward_hook(lambda module, inputs, output: output + 1)
    first_conv = next(module for module in network.modules() if isinstance(module, nn.Conv2d))
    first_conv.register_forward_hook(lambda module, inputs, output: output**2)
    expected = network.eval()(images)
    with fold_batch_norm(network.body, network.backbone_info, torch.float32):
        torch.testing.assert_close(network(images), expected, atol=1e-4, rtol=1e-4)
    assert len(network.backbone_info.conv_bn_pairs) == pair_count
    assert not any("forward" in vars(module) for module in network.modules())


def test_block_convolution_replaces_torchs_forward_and_can_be_folded(monkeypatch):
    """Both depend on the private `nn.Conv2d._conv_forward`."""
    stem = nn.Sequential(nn.Conv2d(3, 8, 7, 2, 3), nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    images = torch.rand(4, 3, 32, 32)
    stem(images)  # updates the running statistics
    expected = stem.eval()(images)
    info = inspect_backbone(stem, 32)
    use_block_convolution(stem)
    kernel_shapes = []
    conv2d = nn.functional.conv2d

    def record_kernel_shape(input, weight, *arguments):
        kernel_shapes.append(weight.shape)
        return conv2d(input, weight, *arguments)

    monkeypatch.setattr(nn.functional, "conv2d", record_kernel_shape)
    torch.testing.assert_close(stem(images), expected, atol=1e-5, rtol=1e-5)
    with fold_batch_norm(stem, info, torch.float32):
        assert stem[1](images) is images
        torch.testing.assert_close(stem(images), expected, atol=1e-5, rtol=1e-5)
    assert kernel_shapes == [(8, 16, 4, 4)] * 2


def test_forward_hooks_are_found_and_a_pre_hook_prevents_folding():
    """Both read torch's private `_forward_hooks` and `_forward_pre_hooks`."""
    body = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Flatten()).eval()
    info = inspect_backbone(body, 4)
    assert info.conv_bn_pairs == [("0", "1")] and get_forward_hooks(body[1]) == []
    body[1].register_forward_pre_hook(min)
    body[1].register_forward_hook(max)
    assert get_forward_hooks(body[1]) == [max, min]
    with fold_batch_norm(body, info, torch.float32):
        assert "forward" not in vars(body[0])


def test_reset_parameters_reinitialises_attention():
    """Its method is the private `_reset_parameters`."""
    attention = nn.MultiheadAttention(8, 2)
    before = attention.in_proj_weight.clone()
    reset_parameters(attention)
    assert not torch.equal(attention.in_proj_weight, before)


def test_convolution_with_two_consumers_is_not_folded():
    class Skip(nn.Sequential):
        def forward(self, x):
            y = self[0](x)
            return (self[1](y) + y).mean((2, 3))

    assert inspect_backbone(Skip(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)).eval(), 16).conv_bn_pairs == []


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"model": state, "epoch": 3},
        lambda state: {"state_dict": {f"module._orig_mod.{key}": value for key, value in state.items()}},
        lambda state: {"state_dict": {}, "state_dict_ema": state, "args": argparse.Namespace(lr=1)},
    ],
)
def test_training_checkpoint_formats_load(tmp_path, wrap):
    state = Network("convnet", 2, 16).body.state_dict()
    torch.save(wrap(state), tmp_path / "last.pth.tar")
    torch.testing.assert_close(Network("convnet", 2, 16, tmp_path / "last.pth.tar").body.state_dict(), state)


def test_position_embeddings_are_resized_to_image_size(tmp_path):
    state = timm.create_model("test_vit").state_dict()
    save_file(state, tmp_path / "vit.safetensors")
    body = Network("test_vit", 2, 32, tmp_path / "vit.safetensors").body
    assert torch.equal(body.blocks[0].attn.qkv.weight, state["blocks.0.attn.qkv.weight"])
    assert body.pos_embed.shape[1] == 5


def test_weights_of_a_deeper_network_are_rejected(tmp_path):
    save_file(timm.create_model("resnet34").state_dict(), tmp_path / "resnet34.safetensors")
    with pytest.raises(fdg.InputError, match=r"not a resnet18.*layer1\.2"):
        Network("resnet18", 2, 32, tmp_path / "resnet34.safetensors")


def test_loading_weights_executes_no_pickled_code(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save({"state_dict": CreatesDirectory()}, tmp_path / "pickled.pt")
    with pytest.raises(fdg.InputError, match="not a state dict"):
        Network("convnet", 2, 16, tmp_path / "pickled.pt")
    assert not (tmp_path / "created").exists()
