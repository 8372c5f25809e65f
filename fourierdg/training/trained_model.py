"""The model that a step has trained: its network, with whatever the user's parts put into the forward pass."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from fourierdg.errors import InputError
from fourierdg.models.network import NetworkWithParts
from fourierdg.training.evaluation import set_temporarily, update_bn
from fourierdg.training.state import describe_architecture, is_built_in
from fourierdg.training.step import TrainStep


def attach_parts(step: TrainStep, network: nn.Module) -> nn.Module:
    """Return `network` itself if its state dict alone determines its outputs, and otherwise a `NetworkWithParts`."""
    if step.initial_architecture is None or describe_architecture(network) == step.initial_architecture:
        return network
    return NetworkWithParts(network, [step.network, *(part for part in step.parts if not is_built_in(part))])


def _get_supplied_model(step: TrainStep, built_in: bool) -> nn.Module | None:
    """Return the model from `evaluated()` of a built-in part, which is a weight average, or of a user's part."""
    models = (part.evaluated() for part in step.parts if is_built_in(part) == built_in)
    return next((model for model in models if model is not None), None)


def _get_float_state(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in module.state_dict().items() if tensor.is_floating_point()}


@contextmanager
def _swap_weights(network: nn.Module, average: nn.Module) -> Iterator[None]:
    """Exchange the two modules' values until exit. It works in place, so that a captured graph stays valid."""
    network_state = _get_float_state(network)
    average_state = _get_float_state(average)
    if changed_names := network_state.keys() ^ average_state.keys():
        raise InputError(f"a weight average can't follow {min(changed_names)}; add or remove that tensor in prepare()")
    pairs = {tensor.data_ptr(): (tensor, average_state[name]) for name, tensor in network_state.items()}  # tied: once

    def swap_values() -> None:
        for tensor, other in pairs.values():
            values = tensor.clone()
            tensor.copy_(other)
            other.copy_(values)

    swap_values()
    try:
        yield
    finally:
        swap_values()


@contextmanager
def use_trained_model(step: TrainStep) -> Iterator[nn.Module]:
    """Yield the model to evaluate, select and save.

    A copy of a modified network lacks later hooks, and its closures call the original's layers. So in a run
    with the user's code, the weights of a built-in average are evaluated inside the network itself.
    """
    supplied = _get_supplied_model(step, built_in=False)
    average = _get_supplied_model(step, built_in=True)
    if average is None:
        yield attach_parts(step, step.network if supplied is None else supplied)
    elif step.initial_architecture is None:
        yield average
    else:
        with _swap_weights(step.network, average):
            yield attach_parts(step, step.network)


def update_average_bn(step: TrainStep, average: nn.Module, batches: Iterable[Tensor]) -> None:
    """Re-estimate the batch norm statistics of `average` in the forward pass with which it is evaluated."""
    network = step.network
    if average is not _get_supplied_model(step, built_in=True) or step.initial_architecture is None:
        return update_bn(average, network, batches)
    with _swap_weights(network, average), set_temporarily(network, "training", False):  # MixStyle reads this flag
        update_bn(network, network, batches)
