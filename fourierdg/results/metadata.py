"""The fields that identify a run: its configuration, its data and its code."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from fourierdg.errors import CorruptFileError, format_validation_error
from fourierdg.files import check_format_version, write_text
from fourierdg.results.results_versions import SHARED_CODE, resolve_versions


class VersionedModel(BaseModel):
    """A JSON file with a format version. Fields are read as `record.id` or `record["id"]`."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)
    format: int = 1

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def write(self, path: Path) -> None:
        """Write atomically, with one field on each line."""
        lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in self.model_dump().items()]
        write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")

    @classmethod
    def read(cls, path: Path, migrate: Callable[[Any], Any] = lambda values: values) -> Self:
        """Read `path`, or raise `InputError` if it is corrupt or too new. `migrate` converts earlier formats."""
        try:
            values = json.loads(path.read_bytes())
            check_format_version(path, values["format"], cls.model_fields["format"].default)
            return cls.model_validate(migrate(values))
        except ValidationError as error:
            raise CorruptFileError(f"{path} is corrupt ({format_validation_error(error):.100})") from None
        except (json.JSONDecodeError, UnicodeDecodeError, LookupError, TypeError):
            raise CorruptFileError(f"{path} is corrupt (invalid JSON, or a missing field)") from None


NumericalFingerprint = dict[str, list[float]]


def _agree_within_rounding(expected: NumericalFingerprint, actual: NumericalFingerprint) -> bool:
    if expected.keys() != actual.keys():
        return False
    for name, values in expected.items():
        tolerance = 8e-3 if name.startswith("penalty") else 1e-3  # a penalty is often a difference of large terms
        if math.dist(values, actual[name]) > tolerance * math.hypot(*values) + 2e-6:
            return False
    return True


class CodeFingerprint(NamedTuple):
    """Identifies a version of a method's code. `source` and `behaviour` are set only by earlier formats."""

    source: str = ""  # a hash of the user's code, or in release 0.1 of all code
    behaviour: NumericalFingerprint | None = None  # it only groups earlier records as their release did
    inputs: dict[str, str] = {}  # noqa: RUF012 (hashes by the name of a component, a source file or a value)
    files: dict[str, str] = {}  # noqa: RUF012 (hashes of the files that were read, which may differ between runs)

    def find_changes(self, other: "CodeFingerprint") -> list[str]:
        """The names of the inputs and files that differ. Released hashes are compared by their results versions."""
        changes = {name for name in self.files.keys() & other.files.keys() if self.files[name] != other.files[name]}
        if self.inputs and other.inputs and self.inputs != other.inputs:
            changes |= {
                name for name, _ in resolve_versions(self.inputs).items() ^ resolve_versions(other.inputs).items()
            }
        return sorted(changes)

    def matches(self, other: "CodeFingerprint") -> bool:
        if self.source != other.source or self.find_changes(other):
            return False
        return (
            self.behaviour is None or other.behaviour is None or _agree_within_rounding(self.behaviour, other.behaviour)
        )

    def merge(self, other: "CodeFingerprint") -> "CodeFingerprint":
        """This version, with the inputs and files that only a matching one knows."""
        return self._replace(inputs=self.inputs or other.inputs, files=other.files | self.files)


class RunKey(NamedTuple):
    """The fields of a spec that differ between the runs of one hyperparameter configuration."""

    target: str | None
    source: str | None
    holdout: str | None
    seed: int


RUN_KEY_FIELDS = RunKey._fields


def get_hyperparameters(spec: dict[str, Any]) -> dict[str, Any]:
    """`spec` without the fields of `RunKey`."""
    return {key: value for key, value in spec.items() if key not in RUN_KEY_FIELDS}


class RunMetadata(VersionedModel):
    """The fields that identify a run, stored in both its record and its checkpoint."""

    format: int = 2
    id: str
    spec: dict[str, Any]
    finished: str  # ISO 8601; in a checkpoint, the time of saving
    data_fingerprint: str
    domains: list[str]
    official: bool  # whether the data is a complete benchmark with the paper's split
    code: str  # a hash of the package's shared training code
    own_code: str = ""  # a hash of the user's parts and backbone, if there are any
    behaviour: NumericalFingerprint | None = None  # only in format 1
    inputs: dict[str, str] = {}  # as in `CodeFingerprint`; empty in format 1
    files: dict[str, str] = {}

    @model_validator(mode="after")
    def _validate_spec(self) -> Self:
        if missing := {"dataset", "method", "backbone", "epochs", *RUN_KEY_FIELDS} - self.spec.keys():
            raise ValueError(f"its spec has no {min(missing)}")
        return self

    @property
    def code_fingerprint(self) -> CodeFingerprint:
        if self.inputs:
            return CodeFingerprint(inputs=self.inputs, files=self.files)
        source = self.code if self.behaviour is None else self.own_code
        return CodeFingerprint(source, self.behaviour, {SHARED_CODE: self.code})

    @property
    def key(self) -> RunKey:
        return RunKey(*(self.spec[name] for name in RUN_KEY_FIELDS))
