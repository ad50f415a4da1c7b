"""Merges a user's YAML file into the pods."""

import itertools
import json
from pathlib import Path
from typing import Any

import yaml

from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.io.locations import Location

MAX_BYTES = 100_000
_REMEDY = "Write a pod's fields, such as `nodeSelector:`, `tolerations:` or `env:`."


def apply_patch(path: Location, pods: dict[str, Any]) -> None:
    """Patch `pods`, which are keyed by role. The file's section for a role is applied last."""
    try:
        patch = _read(Path(path).expanduser())
        sections = {role: patch.pop(role, None) or {} for role in pods}
        for role, section in sections.items():
            for fields in (patch, section):
                pods[role] = _merge(pods[role], _as_pod(fields, role, pods))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", "Check --patch.") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        reason = " ".join(str(error).split())
        raise UsageError(f"{path} is not a patch for pods: {reason}.", _REMEDY) from None


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError("it is over the limit of 100 kB")
    with path.open("rb") as file:
        patch = yaml.safe_load(file)
    if not isinstance(patch, dict):
        raise ValueError("it has no fields")
    # Through JSON, dates become text, and aliases become copies up to the limit.
    tokens = list(itertools.islice(json.JSONEncoder(default=str).iterencode(patch), MAX_BYTES))
    if len(tokens) == MAX_BYTES:
        raise ValueError("its aliases take it over the limit of 100 kB")
    return dict(json.loads("".join(tokens)))


def _as_pod(fields: Any, role: str, pods: dict[str, Any]) -> dict[str, Any]:
    """Spell out the short forms: a bare spec, a bare `env`, and a container without a name."""
    spec = {**fields}
    metadata = {**spec.pop("metadata", {})}
    spec |= spec.pop("spec", {})
    containers = [{"name": role, **each} for each in spec.pop("containers", [])]
    containers += [{"name": role, "env": spec.pop("env")}] if "env" in spec else []
    if unknown := {each["name"] for each in containers} - set(pods):
        raise ValueError(f"the containers are {', '.join(pods)}, and not {unknown.pop()}")
    own = [each for each in containers if each["name"] == role]
    return {"metadata": metadata, "spec": spec | {"containers": own}}


def _merge(old: Any, new: Any) -> Any:
    """Merge mappings by key, where null deletes, and lists of mappings by name, or else append."""
    if old and new is not None and isinstance(old, dict | list) and type(new) is not type(old):
        raise ValueError(f"{new!r} should be a {'list' if isinstance(old, list) else 'mapping'}")
    if isinstance(new, dict) and isinstance(old, dict):
        merged = old | {key: _merge(old.get(key), value) for key, value in new.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if isinstance(new, list) and isinstance(old, list) and old and isinstance(old[0], dict):
        if not all(isinstance(each, dict) for each in new):
            raise ValueError(f"{new!r} should be a list of mappings")
        items: dict[object, Any] = {}
        for index, each in enumerate([*old, *new]):
            key = each.get("mountPath") or each.get("name") or index
            items[key] = _merge(items.get(key), each)
        return list(items.values())
    return new
