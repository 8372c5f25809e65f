"""Collect the hashes of the code that decides a run: the package's components, and the user's code."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any, NamedTuple

import timm

from fourierdg.files import hash_json
from fourierdg.methods.base import Part
from fourierdg.models.backbones import USER_BACKBONES
from fourierdg.provenance.package_hash import hash_component, hash_modules
from fourierdg.provenance.user_inputs import UserInputs
from fourierdg.results.results_versions import SHARED_CODE
from fourierdg.user_code import is_user_module


class RunInputs(NamedTuple):
    hashes: dict[str, str]  # by the name of a component, a file or a value
    user: UserInputs


def get_component(part: type[Part]) -> str:
    return f"{part.__module__}.{part.__name__}"


def _find_user_definitions(backbone: str, parts: Sequence[type[Part]]) -> dict[str, Any]:
    """By name, a run's part classes from outside this package, and its backbone if that is the user's."""
    bases = [base for part in parts for base in part.__mro__ if issubclass(base, Part)]
    definitions: dict[str, Any] = {}
    for base in bases:
        if not base.__module__.startswith("fourierdg.") and base not in definitions.values():
            definitions[base.__name__ + "'" * (base.__name__ in definitions)] = base
    if timm.is_model(backbone) and is_user_module(timm.models.model_entrypoint(backbone).__module__):
        definitions["the backbone"] = timm.models.model_entrypoint(backbone)
    if backbone in USER_BACKBONES:
        definitions["the backbone"] = USER_BACKBONES[backbone]
    return definitions


def _get_namespaces(components: Sequence[str]) -> dict[str, dict[str, Any]]:
    modules = {module for component in components for module, _ in hash_modules(component)}
    return {module: vars(sys.modules[module]) for module in sorted(modules & sys.modules.keys())}


def _find_patches(components: Sequence[str]) -> dict[str, Any]:
    """The user's functions that were assigned to the components' modules or classes at run time."""
    members = {}
    for module, namespace in _get_namespaces(components).items():
        for name, value in namespace.items():
            members[f"{module}.{name}"] = value
            if type(value) is not FunctionType and isinstance(value, type) and value.__module__ == module:
                members |= {f"{module}.{name}.{key}": member for key, member in vars(value).items()}
    functions = {name: value for name, value in members.items() if type(value) is FunctionType}
    return {
        f"patch of {name}": value for name, value in functions.items() if is_user_module(value.__module__ or "builtins")
    }


def hash_constants(components: Sequence[str]) -> dict[str, str]:
    """The current values of the components' public constants, which a caller can change without editing a file."""
    hashes = {}
    for module, namespace in _get_namespaces(components).items():
        for name in filter(str.isupper, namespace.get("__all__", ())):
            with suppress(TypeError):  # a registry of classes
                hashes[f"{module}:{name}"] = hash_json(namespace[name], 12)
    return hashes


def collect_run_inputs(backbone: str, parts: Sequence[type[Part]]) -> RunInputs:
    components = [get_component(part) for part in parts if part.__module__.startswith("fourierdg.")]
    user = UserInputs(_find_user_definitions(backbone, parts) | _find_patches([SHARED_CODE, *components]))
    shared_modules = dict(hash_modules(SHARED_CODE))
    used = user.components - {get_component(Part)}
    hashes = hash_constants([*components, *used])
    for component in [SHARED_CODE, *components, *sorted(used - shared_modules.keys())]:
        hashes[component] = str(hash_component(component))
    return RunInputs(hashes | user.hashes, user)
