"""Find the endpoint's API key. A file that only the user can read keeps it from one run to the next."""

import json
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

from workbench.types.checking import check_key
from workbench.types.errors import WorkbenchError

KEY_VARIABLE = "WORKBENCH_API_KEY"
_FORMAT_VERSION = 1


def key_file() -> Path:
    return platformdirs.user_config_path("jupyter-llm-workbench") / "api-key.json"


def resolve_key(api_key: object) -> tuple[str | None, str]:
    """Return the key, and a description of where it is kept. No message here may quote a key."""
    if api_key is False:
        return None, "none needed"
    if api_key is not None:
        return check_key(api_key, "api_key"), "the one that you gave"
    if from_environment := os.environ.get(KEY_VARIABLE):
        return check_key(from_environment, KEY_VARIABLE), f"in ${KEY_VARIABLE}"
    path = key_file()
    return _stored_key(path), f"in {path}".replace(f"in {Path.home()}{os.sep}", f"in ~{os.sep}")


def _stored_key(path: Path) -> str:
    remedy = f"Delete it to get a new key, or set {KEY_VARIABLE}."
    try:
        if not path.exists():
            _create(path)
        if path.stat().st_mode & 0o077:
            path.chmod(0o600)
        stored = json.loads(path.read_bytes())
        version, key = stored["version"], stored.get("key")
    except OSError as error:
        raise WorkbenchError(
            f"The key file {path} cannot be used ({error.strerror}).", f"Set {KEY_VARIABLE}."
        ) from None
    except (ValueError, KeyError, TypeError):
        raise WorkbenchError(f"The key file {path} is damaged.", remedy) from None
    if version != _FORMAT_VERSION:
        raise WorkbenchError(f"The key file {path} is of another version of Workbench.", remedy)
    return check_key(key, f"The key in {path}")


def _create(path: Path) -> None:
    """Write a temporary file and link it into place, so that two kernels that race agree on one key."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        json.dump({"version": _FORMAT_VERSION, "key": f"wb-{secrets.token_urlsafe(32)}"}, draft)
        draft.flush()
        with suppress(FileExistsError):
            os.link(draft.name, path)
