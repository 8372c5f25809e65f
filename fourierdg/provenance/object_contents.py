"""Reduce an object to the bytes or the values that it consists of, so that it can be hashed."""

import functools
import hashlib
import inspect
import os
import random
import re
import uuid
from types import MappingProxyType, MethodType
from typing import Any

import numpy as np
import torch

from fourierdg.data.base import BaseDataset

UNREADABLE = uuid.uuid4().hex  # stands for contents that can't be read, so that no other process reuses the run
# The objects of these packages are streams, locks, loggers and figures, whose state is no input.
_OUTPUT_PACKAGES = re.compile(
    r"(_io|_thread|threading|logging|ipykernel|tqdm|rich|matplotlib|wandb|tensorboardX|torch\.utils\.tensorboard)\b"
)


def get_object_contents(value: Any) -> bytes | list[Any]:
    """The contents of anything other than a number, a string, a set, a module, a class or a function."""
    if type(value) is bytes:
        return value
    if type(value) in (list, tuple, dict, MappingProxyType):
        return list(value if isinstance(value, list | tuple) else value.items())
    if isinstance(value, torch.Tensor) and not value.is_meta:
        data = value.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy()
        return [str(value.dtype), tuple(value.shape), value.requires_grad, hashlib.sha256(data).digest()]
    if isinstance(value, torch.nn.Module):  # a hook's key is a counter of the whole process, so it is omitted
        hooks = {
            key: [*item.values()] for key, item in vars(value).items() if "_hooks" in key and isinstance(item, dict)
        }
        return [type(value), vars(value) | hooks]
    if isinstance(value, BaseDataset):
        return value.fingerprint.encode()
    if value is os.environ or _OUTPUT_PACKAGES.match(str(type(value).__module__)):
        return b""
    if inspect.isroutine(value) and any(value is item for item in [*vars(random).values(), *vars(np.random).values()]):
        return [value.__name__]  # each run seeds the global generator to which it is bound
    if isinstance(value, MethodType | property | staticmethod | classmethod | functools.cached_property):
        return [getattr(value, name, None) for name in ("__func__", "__self__", "fget", "fset", "func")]
    try:
        reduced = value.__reduce_ex__(4)  # what `copy` would rebuild it from
    except Exception:  # the exception's type depends on the object
        return [type(value), getattr(value, "__dict__", None) or re.sub(r"0x\w+", UNREADABLE, repr(value))]
    if isinstance(reduced, str):  # the name of a global
        return [reduced, getattr(value, "__wrapped__", None)]
    return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]
