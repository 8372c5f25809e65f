"""Restore a step's tensors and Python attributes from a checkpoint, or report the first one that can't be restored."""

import ast
from typing import Any

from torch import Tensor

from fourierdg.training.state import OPAQUE_PREFIX, describe_python_state, diff_states, find_opaque_attributes
from fourierdg.training.step import TrainStep


def _is_literal(description: str | None) -> bool:
    try:
        ast.literal_eval(description or "")
    except (ValueError, SyntaxError):
        return False
    return True


def get_python_state_changes(step: TrainStep) -> dict[str, str | None]:
    """Return the descriptions of the attributes that have changed since the step was built, or that may have."""
    state = describe_python_state(step)
    return diff_states(step.initial_python_state, state) | find_opaque_attributes(state)


def _restore_literals(step: TrainStep, expected: dict[str, str]) -> None:
    owners: dict[str, Any] = dict(step.named_modules()) | dict(step.named_parameters())
    current = describe_python_state(step)
    for path, description in diff_states(current, expected).items():
        owner, _, attribute = path.rpartition(".")
        if owner in owners and _is_literal(description or current[path]):
            if description is None:
                delattr(owners[owner], attribute)
            else:
                setattr(owners[owner], attribute, ast.literal_eval(description))


def restore_checkpoint(
    step: TrainStep, tensors: dict[str, Tensor], changes: dict[str, str | None], epoch: int, is_within_epoch: bool
) -> str | None:
    """Restore a new step to the start of `epoch`, or to a step within it. Return None, or what can't be restored."""
    for path, description in changes.items():
        if OPAQUE_PREFIX in (description or ""):
            return step.format_attribute_path(path)
    # A checkpoint holds no code, so the epoch hooks run again to recreate objects such as layers and forward hooks.
    # `end_epoch` may be slow or write a log, so it runs only if such an object has changed.
    has_changed_object = not all(map(_is_literal, changes.values()))
    for index in range(epoch + is_within_epoch):
        if index > 0:
            step.start_epoch(index)
        if has_changed_object and index < epoch:
            step.end_epoch(index)

    expected = {path: text for path, text in (step.initial_python_state | changes).items() if text is not None}
    _restore_literals(step, expected)
    module_paths = {path for path, _ in step.named_modules(remove_duplicate=False)}
    unowned = [
        path for path in tensors if not path.startswith("optimizer.") and path.rpartition(".")[0] not in module_paths
    ]
    step.load_tensors({path: tensor for path, tensor in tensors.items() if path not in unowned})
    if unowned:
        return step.format_attribute_path(unowned[0])
    for path, description in diff_states(describe_python_state(step), expected).items():
        if not _is_literal(description):
            return step.format_attribute_path(path)
    return None
