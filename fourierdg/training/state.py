"""Describe a module's Python attributes as text, so that graph guards and checkpoints can detect a change.

A literal, such as `0.5` or `[1, 2]`, is described by its source, and any other object by a hash of its contents.
Descriptions are stored in checkpoints and hashed into the name of a user's backbone, so their text must not change.
"""

import hashlib
from collections.abc import Iterator
from functools import cached_property, partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fourierdg.errors import InputError
from fourierdg.methods.base import Part, Run
from fourierdg.models.layers import get_forward_hooks
from fourierdg.training.torch_internals import get_hooks

OPAQUE_PREFIX = "<unseen"  # describes an object whose contents can't be read, such as a generator
_MODULE_INTERNALS = set(vars(nn.Module())) - {"training"}


class _StateDescriber:
    """Describes values. The root's submodules and tensors are tracked separately, so it refers to them by path."""

    def __init__(self, root: nn.Module, with_globals: bool) -> None:
        self.paths = {id(value): path for path, value in [*root.named_modules(), *get_named_tensors(root).items()]}
        self.with_globals = with_globals

    def describe(self, value: Any, parents: tuple[int, ...] = ()) -> str:
        value_type = type(value)
        if value is None or value_type in (bool, int, str, bytes):
            return repr(value)
        if value_type is float:
            return repr(value).replace("inf", "1e999")  # a literal that parses as infinity
        if id(value) in self.paths:
            return f"<{self.paths[id(value)]}>"
        if id(value) in parents or len(parents) > 12 or isinstance(value, type | ModuleType | Run | RemovableHandle):
            return f"<{getattr(value, '__name__', value_type.__name__)}>"
        describe = partial(self.describe, parents=(*parents, id(value)))
        if value_type is dict:
            return "{" + ", ".join(f"{describe(key)}: {describe(item)}" for key, item in value.items()) + "}"
        if value_type is list:
            return "[" + ", ".join(map(describe, value)) + "]"
        if value_type is tuple:
            return "(" + "".join(f"{describe(item)}," for item in value) + ")"
        if value_type is set:
            return "{" + ", ".join(sorted(map(describe, value))) + "}" if value else "set()"
        if isinstance(value, Tensor):
            data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        elif isinstance(value, np.ndarray):
            data = value.tobytes()
        else:
            contents = self._get_contents(value)
            description = OPAQUE_PREFIX if contents is None else describe(contents)
            if OPAQUE_PREFIX in description:
                return f"{OPAQUE_PREFIX} {value_type.__name__}>"
            data = description.encode()
        return f"<{value_type.__name__} {hashlib.sha256(data).hexdigest()[:12]}>"

    def _get_contents(self, value: Any) -> list[Any] | None:
        """Return the values that make up an object, or None if it doesn't expose them."""
        if isinstance(value, torch.optim.Optimizer):
            raise InputError(
                "a part can't hold an optimiser, because the trainer steps its parameters; to configure theirs, "
                'define own_optimizer(self) to return settings such as {"optimizer": "adam", "lr": 0.001}'
            )
        if isinstance(value, FunctionType):
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            contents = [value.__qualname__, value.__defaults__, closure]
            is_library = "site-packages" in value.__code__.co_filename
            if self.with_globals and not is_library and not (value.__module__ or "").startswith("fourierdg."):
                contents.append([value.__globals__.get(name) for name in value.__code__.co_names])
            return contents
        if isinstance(value, property | staticmethod | classmethod | cached_property):
            return [getattr(value, name, None) for name in ("fget", "__func__", "func")]
        try:
            reduced = value.__reduce_ex__(4)  # what `copy` would rebuild it from
        except Exception:  # the exception's type depends on the object
            return None
        return [list(item) if isinstance(item, Iterator) else item for item in reduced]


def get_named_tensors(root: nn.Module) -> dict[str, Tensor]:
    """Return every parameter, buffer and plain tensor attribute, by path."""
    tensors: dict[str, Tensor] = dict(root.named_parameters(remove_duplicate=False))
    tensors |= dict(root.named_buffers(remove_duplicate=False))
    for path, module in root.named_modules():
        tensors |= {f"{path}.{key}": value for key, value in vars(module).items() if isinstance(value, Tensor)}
    return tensors


def describe_python_state(root: nn.Module, with_globals: bool = False) -> dict[str, str]:
    """Describe the attributes of `root`'s submodules. `with_globals` adds parts' classes and the globals they read."""
    describe = _StateDescriber(root, with_globals).describe
    state: dict[str, str] = {}
    for path, module in list(root.named_modules())[1:]:
        values = {key: value for key, value in vars(module).items() if key not in _MODULE_INTERNALS}
        values |= get_hooks(module) | {"__class__": type(module)}
        if with_globals and isinstance(module, Part):
            members = [item for base in type(module).__mro__ if base not in Part.__mro__ for item in vars(base).items()]
            values["__mro__"] = [value for key, value in members if not key.startswith("__")]
        state |= {f"{path}.{key}": describe(value) for key, value in values.items() if not isinstance(value, Tensor)}
    for path, parameter in root.named_parameters():
        state[f"{path}.requires_grad"] = repr(parameter.requires_grad)
        state[f"{path}.shape"] = f"<{list(parameter.shape)}>"
        state |= {f"{path}.{key}": describe(hooks) for key, hooks in get_hooks(parameter).items()}
    return state


def is_built_in(value: Any) -> bool:
    """Return whether this package defines a function, a class, or an object's class."""
    definition = value.func if isinstance(value, partial) else value
    return str(getattr(definition, "__module__", "")).startswith("fourierdg.")


class Architecture(NamedTuple):
    """Everything but the values of its state dict that decides a network's outputs in evaluation mode."""

    tensor_names: list[str]  # of the state dict
    attributes: dict[str, str]


def describe_architecture(network: nn.Module) -> Architecture:
    """Describe `network`. The built-in parts' hooks are omitted, because they act only in training mode."""
    root = nn.ModuleList([network])  # `describe_python_state` skips the root module
    ignored = (".training", ".requires_grad", "_hooks")
    attributes = {path: text for path, text in describe_python_state(root).items() if not path.endswith(ignored)}
    describe = _StateDescriber(nn.Module(), with_globals=False).describe
    saved_names = root.state_dict().keys()
    attributes |= {
        path: describe(tensor) for path, tensor in get_named_tensors(root).items() if path not in saved_names
    }
    for path, module in root.named_modules():
        attributes[f"{path}.hook_count"] = str(sum(not is_built_in(hook) for hook in get_forward_hooks(module)))
    return Architecture(list(network.state_dict()), attributes)


def diff_states(before: dict[str, str], after: dict[str, str]) -> dict[str, str | None]:
    """Return the descriptions in `after` that differ from `before`, with None for a deleted attribute."""
    return {path: after.get(path) for path in before | after if before.get(path) != after.get(path)}


def find_opaque_attributes(state: dict[str, str]) -> dict[str, str]:
    """Return the descriptions of the parts' attributes in which a change can't be detected."""
    return {path: text for path, text in state.items() if path.startswith("parts.") and OPAQUE_PREFIX in text}
