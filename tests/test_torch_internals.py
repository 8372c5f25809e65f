"""Each use of torch's private API does what the trainer relies on. null_gpu/checks.py tests those that need CUDA."""

import pytest
import torch
from torch import nn

from fourierdg.training import torch_internals

OPTIMIZERS = [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.Adam, {}), (torch.optim.AdamW, {})]


def copy_state(optimizer, parameter):
    return [tensor.detach().clone() for tensor in (parameter, *optimizer.state[parameter].values())]


@pytest.mark.parametrize(("optimizer_class", "options"), OPTIMIZERS)
@pytest.mark.parametrize("use_scaler", [False, True])
def test_found_inf_makes_a_fused_optimizer_skip_its_step(optimizer_class, options, use_scaler):
    parameter = nn.Parameter(torch.ones(3))
    optimizer = optimizer_class([parameter], lr=0.1, weight_decay=0.1, fused=True, **options)
    scaler = torch.GradScaler("cpu", enabled=use_scaler)

    def take_step(should_skip, gradient=1.0):
        scaler.scale(parameter.sum() * gradient).backward()
        with torch_internals.skip_step_if(torch.tensor(should_skip), optimizer):
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert not hasattr(optimizer, "found_inf")
        return copy_state(optimizer, parameter)

    before = take_step(False)
    torch.testing.assert_close(take_step(True), before, atol=0, rtol=0)
    if use_scaler:  # an overflow is still skipped
        torch.testing.assert_close(take_step(False, float("inf")), before, atol=0, rtol=0)
    assert not any(map(torch.equal, take_step(False), before))


def test_the_scalers_tensors_are_live():
    scaler = torch.GradScaler("cpu", init_scale=8)
    loss_scale, steps_at_scale = torch_internals.get_scaler_tensors(scaler, torch.device("cpu"))
    assert loss_scale == 8
    loss_scale.fill_(4)
    parameter = nn.Parameter(torch.ones(()))
    scaler.scale(parameter).backward()
    assert parameter.grad == 4
    scaler.step(torch.optim.SGD([parameter]))
    scaler.update()
    assert steps_at_scale == 1


def test_a_disabled_scaler_has_no_tensors():
    scaler = torch.GradScaler("cpu", enabled=False)
    assert torch_internals.get_scaler_tensors(scaler, torch.device("cpu")) == (None, None)
    torch_internals.reset_scaler(scaler)


def test_reset_scaler_allows_a_step_after_a_failed_one():
    parameter = nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([parameter])
    scaler = torch.GradScaler("cpu")
    scaler.scale(parameter).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(optimizer)
    torch_internals.reset_scaler(scaler)
    scaler.unscale_(optimizer)


@pytest.mark.parametrize("hook_type", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_get_hooks_finds_a_modules_hooks(hook_type):
    module = nn.Linear(1, 1)
    with getattr(module, f"register_{hook_type}_hook")(print):
        assert list(torch_internals.get_hooks(module).values()) == [(print,)]
    assert torch_internals.get_hooks(module) == {}


def test_get_hooks_finds_a_parameters_hooks():
    parameter = nn.Parameter(torch.ones(()))
    assert torch_internals.get_hooks(parameter) == {}
    parameter.register_hook(print)
    assert torch_internals.get_hooks(parameter) == {"_backward_hooks": (print,)}


def test_multiply_in_place():
    tensors = [torch.ones(2), torch.ones(())]
    torch_internals.multiply_in_place(tensors, torch.tensor(3.0))
    assert [tensor.tolist() for tensor in tensors] == [[3, 3], 3]
    torch_internals.multiply_in_place([], torch.tensor(3.0))


def test_batch_norm_is_the_base_of_every_batch_norm_and_no_other_norm():
    assert all(
        issubclass(norm, torch_internals.BatchNorm) for norm in (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)
    )
    assert not issubclass(nn.InstanceNorm2d, torch_internals.BatchNorm)


def test_cpu_supports_bf16_implies_avx512():
    supported = torch_internals.cpu_supports_bf16()
    assert supported is False or (supported is True and torch.backends.cpu.get_cpu_capability() == "AVX512")


def test_the_configured_compiler_notices_a_new_hook():
    module = nn.Identity()
    compiled = torch.compile(lambda x: module(x) + 1, backend="eager")
    with torch_internals.configure_compiler():
        assert torch._dynamo.config.recompile_limit == 256
        assert compiled(torch.ones(())) == 2
        module.register_forward_hook(lambda module, inputs, output: output * 5)
        assert compiled(torch.ones(())) == 6


def test_a_dispatch_mode_sees_operators_and_their_tags():
    operators = []

    class OperatorRecorder(torch_internals.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.append(operator)
            return operator(*args, **(kwargs or {}))

    tensor = torch.ones(())
    with OperatorRecorder():
        tensor.item()
    assert torch.Tag.data_dependent_output in operators[-1].tags
