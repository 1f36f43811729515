"""One stored version: its manifest and its verified files."""

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, Field, FiniteFloat, JsonValue, ValidationError, model_validator

from service.errors import InvalidError, format_validation_error
from service.models.registry import AnyArchitecture
from service.preprocessing.specs import AnySpec
from service.runtime.arrays import Array
from service.schemas import InputKind

FORMAT = 2  # format 1 differs only in that its graph contains a second copy of the weights
MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "weights.safetensors"
GRAPH_FILE = "graph.onnx"
FAST_GRAPH_FILE = "fast.onnx"
VOCABULARY_FILE = "vocabulary.txt"
CARD_FILE = "README.md"


class Calibration(BaseModel):
    temperature: FiniteFloat = Field(1.0, gt=0, description="Divides the logits.")
    min_confidence: float = Field(0.7, ge=0, le=1, description="Below it, an answer is uncertain.")
    min_familiarity: FiniteFloat | None = Field(
        None, description="The equivalent threshold for the `familiarity` output, if there is one."
    )


class _FormatHeader(BaseModel):
    format: int


class Manifest(BaseModel):
    """The model name and version come from the path, so a copied directory is a valid version."""

    format: int = FORMAT
    architecture: AnyArchitecture
    labels: list[str]
    preprocessing: AnySpec
    calibration: Calibration = Calibration()
    checksums: dict[str, str] = Field({}, description="SHA-256 by file name.")
    scores: dict[str, float] = {}
    data: list[str] = []
    recipe: dict[str, JsonValue] = {}

    @property
    def kind(self) -> InputKind:
        return "text" if self.architecture.task == "text" else "image"

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        class_count = self.architecture.classes
        if not len(set(self.labels)) == len(self.labels) == class_count:
            raise ValueError(
                f"`labels` must hold {class_count} unique values; got {len(set(self.labels))} "
                f"in {len(self.labels)} entries"
            )
        self.architecture.check_compatibility(self.preprocessing, self.labels)
        return self


@dataclass(frozen=True)
class ModelArtifacts:
    """The files of a version. They are read once, so the verified bytes are the served bytes."""

    manifest: Manifest
    weights_file: bytes
    graph: bytes  # its tensors are offsets into `weights_file`
    vocabulary: list[str]
    fast_graph: bytes = b""  # an optimised equivalent of `graph`, without intermediate outputs

    @cached_property
    def weights(self) -> dict[str, Array]:
        return safetensors.numpy.load(self.weights_file)

    def write_files(self, directory: Path, card: str) -> None:
        files = {WEIGHTS_FILE: self.weights_file, GRAPH_FILE: self.graph}
        if self.fast_graph:
            files[FAST_GRAPH_FILE] = self.fast_graph
        if self.vocabulary:
            files[VOCABULARY_FILE] = "".join(f"{token}\n" for token in self.vocabulary).encode()
        checksums = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        manifest = self.manifest.model_copy(update={"checksums": checksums})
        files[MANIFEST_FILE] = manifest.model_dump_json(indent=2).encode() + b"\n"
        files[CARD_FILE] = card.encode()
        for name, data in files.items():
            with (directory / name).open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())


def _make_error(directory: Path, reason: str) -> InvalidError:
    detail = f"{directory.parent.name} version {directory.name}: {reason}"
    return InvalidError("broken_version", detail)


def _read_file(directory: Path, name: str) -> bytes:
    try:
        return (directory / name).read_bytes()
    except OSError as error:
        raise _make_error(directory, f"cannot read {name}: {error.strerror}") from error


def read_manifest(directory: Path) -> Manifest:
    data = _read_file(directory, MANIFEST_FILE)
    try:
        if not 1 <= (stored_format := _FormatHeader.model_validate_json(data).format) <= FORMAT:
            reason = f"it is in format {stored_format}, and this release reads 1 to {FORMAT}"
            raise _make_error(directory, reason)
        return Manifest.model_validate_json(data)
    except ValidationError as error:
        reason = f"{MANIFEST_FILE} is not valid: {format_validation_error(error)}"
        raise _make_error(directory, reason) from error


def read_artifacts(directory: Path) -> ModelArtifacts:
    manifest = read_manifest(directory)

    def read_and_verify(name: str) -> bytes:
        data = _read_file(directory, name)
        if hashlib.sha256(data).hexdigest() != manifest.checksums.get(name):
            raise _make_error(directory, f"{name} does not match its checksum")
        return data

    vocabulary = []
    if expected_size := manifest.architecture.get_vocabulary_size():
        vocabulary = read_and_verify(VOCABULARY_FILE).decode().split("\n")[:-1]
        if len(vocabulary) != expected_size:
            reason = f"{VOCABULARY_FILE} must have {expected_size} tokens; got {len(vocabulary)}"
            raise _make_error(directory, reason)
    fast_graph = read_and_verify(FAST_GRAPH_FILE) if FAST_GRAPH_FILE in manifest.checksums else b""
    weights_file = read_and_verify(WEIGHTS_FILE)
    graph = read_and_verify(GRAPH_FILE)
    artifacts = ModelArtifacts(manifest, weights_file, graph, vocabulary, fast_graph)
    try:
        weights = artifacts.weights
    except safetensors.SafetensorError as error:
        raise _make_error(directory, f"cannot parse {WEIGHTS_FILE}: {error}") from error
    for name, tensor in weights.items():
        if not np.isfinite(tensor).all():
            raise _make_error(directory, f"the tensor {name} contains NaN or infinity")
    return artifacts
