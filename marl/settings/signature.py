"""Signatures that tell the user's own runs from other people's.

They are keyed with a secret in the user's config folder, so no run folder can forge one.
"""

import contextlib
import hmac
import json
import os
import secrets
import tempfile
from collections.abc import Iterable
from pathlib import Path

import platformdirs

_KEY_BYTES = 32
_PROCESS_KEY = secrets.token_bytes(_KEY_BYTES)
"""Used where no key can be kept, as in a read-only home. Later processes will ask for trust."""


def sign(value: object) -> str:
    """The signature of a JSON value."""
    return hmac.digest(_key(), json.dumps(value, default=repr).encode(), "sha256").hex()


def is_signed(value: object, signatures: Iterable[object]) -> bool:
    try:
        own = sign(value)
        return any(hmac.compare_digest(own, str(found)) for found in signatures)
    except TypeError:  # A key that JSON cannot hold, or a signature that is not ASCII: not ours.
        return False


def _key() -> bytes:
    file = platformdirs.user_config_path("marl") / "key"
    try:
        if not file.exists():
            _create_key(file)
        key = file.read_bytes()
    except OSError:
        return _PROCESS_KEY
    return key if len(key) == _KEY_BYTES else _PROCESS_KEY


def _create_key(file: Path) -> None:
    """A link appears whole and never overwrites, so processes that start together agree."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=file.parent) as draft:  # Only its owner can read it.
        draft.write(secrets.token_bytes(_KEY_BYTES))
        draft.flush()
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, file)
