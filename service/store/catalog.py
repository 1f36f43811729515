"""List models and versions, select the active version, and publish new ones."""

import errno
import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from service.errors import InvalidError, NotFoundError
from service.store.version import ModelArtifacts, read_manifest

SHIPPED_STORE = Path(__file__).resolve().parents[2] / "model_store"
PIN_FILE = "PINNED"  # in a model directory; contains the version that stays active
HELD_FILE = "HELD"  # in a version directory; contains the reason not to activate it
FINGERPRINT_FILE = "seen.bin"  # in a version directory; short hashes of the training items
_MODEL_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)
_VERSION = re.compile(r"[1-9][0-9]{0,17}")
_DRAFT_GLOB = "*/." + "[0-9a-f]" * 32


def _scan_directory(parent: Path, pattern: re.Pattern[str]) -> list[os.DirEntry[str]]:
    """Return the matching entries: none if `parent` is missing, OSError if it is unreadable."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(parent) as entries:
        return [entry for entry in entries if pattern.fullmatch(entry.name)]
    return []


@contextmanager
def _lock_directory(directory: Path, operation: int) -> Iterator[None]:
    """Hold a `flock`, which the kernel releases even if the process is killed."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


def is_held(directory: Path) -> bool:
    """Return whether activating this version requires `models activate`."""
    return os.path.exists(directory / HELD_FILE)  # noqa: PTH110 - Path: raises on EACCES


class Store:
    """The user's model directory, overlaid on the shipped store, which is never written.

    Methods that take a `name` raise OSError if that model's directory or pin file cannot be read.
    """

    def __init__(self, root: Path | None = None) -> None:
        self.root = root or SHIPPED_STORE
        self._roots = list(dict.fromkeys([SHIPPED_STORE, self.root]))

    def list_names(self) -> list[str]:
        """Return the models that have versions or an unreadable directory."""
        names = {entry.name for root in self._roots for entry in _scan_directory(root, _MODEL_NAME)}
        for name in list(names):
            with suppress(OSError):
                if not self.list_versions(name):
                    names.remove(name)
        return sorted(names)

    def list_versions(self, name: str) -> dict[int, Path]:
        """Return the directories by ascending version. A user version shadows a shipped one."""
        roots = self._roots if _MODEL_NAME.fullmatch(name) else []
        entries = (entry for root in roots for entry in _scan_directory(root / name, _VERSION))
        versions = {int(entry.name): Path(entry) for entry in entries if entry.is_dir()}
        return dict(sorted(versions.items()))

    def is_user_version(self, directory: Path) -> bool:
        return directory.parent.parent == self.root != SHIPPED_STORE

    def get_pinned_version(self, name: str) -> int | None:
        """Return the pinned version, or None if there is no pin or its version was deleted."""
        pin_path = self.root / name / PIN_FILE
        try:
            version = int(pin_path.read_bytes().strip() or 0)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError as error:
            raise OSError(errno.EINVAL, "Not a version number", str(pin_path)) from error
        return version if version in self.list_versions(name) else None

    def list_candidates(self, name: str) -> list[Path]:
        """Return the directory that should be active, then its fallbacks in order of preference.

        A pin comes first, then the user's newest version, then the newest shipped one. Fallbacks
        are older than the first. A held version is a candidate only when it is pinned.
        """
        if not (versions := self.list_versions(name)):
            return []
        ranked = [path for path in reversed(versions.values()) if not is_held(path)]
        ranked.sort(key=self.is_user_version, reverse=True)
        if pinned := versions.get(self.get_pinned_version(name) or 0):
            ranked.insert(0, pinned)
        return ranked[:1] + [path for path in ranked if int(path.name) < int(ranked[0].name)]

    def locate_version(self, name: str, version: int | None = None) -> Path:
        """Return the directory of `version`; by default, of the active version."""
        versions = self.list_versions(name)
        if not versions:
            available = ", ".join(self.list_names())
            raise NotFoundError("unknown_model", f"Unknown model {name!r}. Available: {available}.")
        if version in versions:
            return versions[version]
        if not version and (candidates := self.list_candidates(name)):
            return candidates[0]
        available = ", ".join(map(str, versions))
        missing = f"version {version}" if version else "active version"
        detail = f"{name} has no {missing}. Specify or activate one of: {available}."
        raise NotFoundError("unknown_version", detail)

    def check_writable(self, name: str, kind: str | None = None) -> None:
        """Raise unless a model of the input `kind` can be published as `name`."""
        with self._create_draft(name, kind):
            self.list_candidates(name)

    @contextmanager
    def _create_draft(self, name: str, kind: str | None = None) -> Iterator[Path]:
        """Yield a hidden directory in the model's directory, for files that are then renamed."""
        if not _MODEL_NAME.fullmatch(name):
            syntax = "up to 64 letters, digits, '.', '-' and '_', starting with a letter or digit"
            raise InvalidError("bad_name", f"Invalid model name {name!r}. Use {syntax}.")
        in_checkout = (SHIPPED_STORE.parent / "pyproject.toml").exists()
        if self.root.resolve().is_relative_to(SHIPPED_STORE) and not in_checkout:
            raise InvalidError("bad_store", "--store must be outside the installed package.")
        if kind and (stored_kind := self.get_input_kind(name)) not in (None, kind):
            # A different input kind would break the callers of a deployed model.
            raise InvalidError("bad_name", f"{name} classifies {stored_kind}s. Use another name.")
        self.root.mkdir(parents=True, exist_ok=True)
        draft = self.root / name / f".{uuid.uuid4().hex}"
        try:
            with _lock_directory(self.root, fcntl.LOCK_SH):
                draft.mkdir(parents=True)
                yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            # Delete the drafts of killed runs, unless a live run holds the shared lock.
            with suppress(OSError), _lock_directory(self.root, fcntl.LOCK_EX | fcntl.LOCK_NB):
                for abandoned in self.root.glob(_DRAFT_GLOB):
                    shutil.rmtree(abandoned, ignore_errors=True)
                draft.parent.rmdir()  # raises unless it is empty

    def get_input_kind(self, name: str) -> str | None:
        """Return "image" or "text". User versions take precedence over shipped ones."""
        directories = list(self.list_versions(name).values())
        for directory in list(filter(self.is_user_version, directories)) or directories:
            with suppress(InvalidError):
                return read_manifest(directory).kind
        return None

    def pin_version(self, name: str, version: int | None) -> None:
        """Activate `version` and remove its hold. None removes the pin."""
        with self._create_draft(name) as draft:
            pin_path = draft.with_name(PIN_FILE)
            if version is None:
                pin_path.unlink(missing_ok=True)
                return
            (draft / PIN_FILE).write_text(f"{version}\n")
            (draft / PIN_FILE).replace(pin_path)
            (draft.with_name(str(version)) / HELD_FILE).unlink(missing_ok=True)

    def publish_version(
        self,
        name: str,
        artifacts: ModelArtifacts,
        card: str,
        hold_reason: str | None = None,
        fingerprints: bytes = b"",
    ) -> int:
        """Add the next version atomically, with its hold, by renaming a draft directory."""
        with self._create_draft(name, artifacts.manifest.kind) as draft:
            if hold_reason:
                (draft / HELD_FILE).write_text(f"{hold_reason}\n", "utf-8")
            if fingerprints:
                (draft / FINGERPRINT_FILE).write_bytes(fingerprints)
            artifacts.write_files(draft, card)
            with _lock_directory(draft.parent, fcntl.LOCK_EX):  # no two runs may take one number
                version = max(self.list_versions(name), default=0) + 1
                draft.rename(draft.with_name(str(version)))
        return version
