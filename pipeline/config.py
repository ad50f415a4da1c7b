"""Settings: a method's defaults, then a preset, then a TOML file, then single values."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from findling.pipeline.registry import load_method
from findling.stages.protocol import Stage
from findling.storage_schemas.errors import UsageError, unknown
from findling.storage_schemas.io.locations import Location, refuse_secret
from findling.storage_schemas.records import RunRecord

T = TypeVar("T")

MAX_CONFIG_CHARACTERS = 1_000_000

Seconds = Annotated[float, Field(gt=0, le=1e6)]


@dataclass(frozen=True)
class RunSettings:
    """How long to wait, and what to hold in memory. These never change a result."""

    read_seconds: Annotated[
        Seconds, Field(description="Wait for one file of a mount or web server.")
    ] = 60.0
    stall_seconds: Annotated[Seconds, Field(description="Stop if no unit finishes.")] = 1800.0
    connect_seconds: Annotated[Seconds, Field(description="Wait for a scheduler.")] = 20.0
    resident_share: Annotated[
        float, Field(ge=0, le=0.8, description="Of a worker's memory, for the graph; 0 streams it.")
    ] = 0.4


@dataclass(frozen=True)
class Configuration:
    """A method's stages, each built with its checked settings."""

    method: str
    stages: tuple[Stage, ...]
    run: RunSettings

    def stage(self, kind: type[T]) -> T:
        return next(stage for stage in self.stages if isinstance(stage, kind))

    def worker_bytes(self, images: int) -> float:
        return max(
            load_method(self.method).worker_bytes,
            *(stage.worker_bytes(images) for stage in self.stages),
        )

    def max_local_workers(self, at_most: int) -> int:
        limits = (stage.max_local_workers() for stage in self.stages)
        return min(at_most, *(limit or at_most for limit in limits))

    def settings(self) -> dict[str, dict[str, Any]]:
        """Return every value, defaults too, so that a later release resumes with the same."""
        return {stage.name: asdict(stage) for stage in self.stages} | {"run": asdict(self.run)}

    def check_stage(self, name: str | None) -> None:
        names = [stage.name for stage in self.stages]
        if name is not None and name not in names:
            raise unknown("stage", name, names)


def flatten(settings: Mapping[str, object]) -> dict[str, object]:
    """Turn {"stage": {"key": 1}} into {"stage.key": 1}."""
    flat: dict[str, object] = {}
    for name, value in settings.items():
        entries = value.items() if isinstance(value, Mapping) else [(None, value)]
        flat |= {f"{name}.{key}" if key else name: entry for key, entry in entries}
    return {
        name.strip().lower().replace("-", "_"): os.fspath(v) if isinstance(v, os.PathLike) else v
        for name, v in flat.items()
    }


def recorded_settings(record: RunRecord) -> dict[str, object]:
    """Return a store's settings, less those of stages that other commands added to it."""
    method = load_method(record.method)
    added = [stage.name for stage in method.post_stages()]
    own = {name: values for name, values in record.settings.items() if name not in added}
    return dict(method.migrate_settings(flatten(own)))


def user_settings(
    config: Location | None, settings: Mapping[str, object] | None
) -> dict[str, object]:
    """Return the settings of the TOML file `config`, overridden by `settings`."""
    given = flatten(settings or {})
    if config is None:
        return given
    remedy = "Check --config."
    try:
        with Path(config).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CONFIG_CHARACTERS)
            if file.read(1):
                raise UsageError(f"{config} is over the 1 MB limit for settings.", remedy)
        return flatten(tomllib.loads(text)) | given
    except OSError as error:
        raise UsageError(f"Cannot read {config}: {error.strerror}.", remedy) from None
    except RecursionError:
        raise UsageError(f"{config} is nested too deeply for settings.", remedy) from None
    except ValueError as error:
        raise UsageError(
            f"{config} is not TOML in UTF-8: {error}.", "Write `[stage]`, then `key = value` lines."
        ) from None


def preset_settings(method: str, preset: str | None) -> dict[str, object]:
    """Return a preset's settings, and defaults that undo any other preset in the store."""
    chosen = load_method(method)
    if preset is None:
        return {}
    presets = {"default": {}, **chosen.presets}
    if preset not in presets:
        raise unknown(f"preset of {method}", preset, presets)
    defaults = _defaults(chosen.stages())
    undone = {name: defaults[name] for each in presets.values() for name in each}
    return {**undone, **presets[preset]}


def kept_settings(method: str, record: RunRecord | None, *, reset: bool) -> dict[str, object]:
    """Return those of a store's settings that hold for a run of `method`.

    `reset` keeps only the machine's choices, since changing one would read every image again.
    """
    values = recorded_settings(record) if record else {}
    if record and record.method != method:
        values = {name: v for name, v in values.items() if name.startswith(("run.", "catalog."))}
    chosen = load_method(method).machine_settings()
    return {name: value for name, value in values.items() if not reset or name in chosen}


def machine_settings(method: str, given: Mapping[str, object]) -> dict[str, object]:
    """Return this machine's choices, for those of its settings that are not `given`."""
    choices = load_method(method).machine_settings()
    return {name: choose() for name, choose in choices.items() if name not in given}


def _defaults(stage_types: Sequence[type[Stage]]) -> dict[str, object]:
    values = {f"{s.name}.{field.name}": field.default for s in stage_types for field in fields(s)}
    return values | {f"run.{field.name}": field.default for field in fields(RunSettings)}


def configure(method: str, values: Mapping[str, object], seed: int | None = None) -> Configuration:
    """Check `values`, which are keyed "stage.key", and build the method's stages from them."""
    stage_types = load_method(method).stages()
    if seed is not None and not 0 <= seed < 2**32:
        raise UsageError(f"The seed cannot be {seed}.", "Give a number from 0 to 4294967295.")
    valid = _defaults(stage_types)
    seeds = {name: seed for name in valid if name.endswith(".seed") and seed is not None}
    for name, value in values.items():
        if name not in valid:
            raise unknown("setting", name, valid)
        if isinstance(value, Mapping | list):
            raise UsageError(f"{name} cannot be a table or a list.", "Give one value.")
        refuse_secret(str(value), name)
        if value == "" != valid[name]:  # as a path, it would mean the current folder
            raise UsageError(f"{name} cannot be empty.", "Give a value, or leave it out.")
        if isinstance(value, bool) and not isinstance(valid[name], bool):  # pydantic reads it as 1
            raise UsageError(f"{name} cannot be {value}.", "It is not a switch.")
    values = {**seeds, **values}
    stages = tuple(_build(kind, kind.name, values) for kind in stage_types)
    return Configuration(method, stages, _build(RunSettings, "run", values))


def _build(kind: type[T], section: str, values: Mapping[str, object]) -> T:
    prefix = f"{section}."
    given = {name.removeprefix(prefix): v for name, v in values.items() if name.startswith(prefix)}
    try:
        return TypeAdapter(kind).validate_python(given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = ".".join([section, *map(str, problem["loc"][:1])])
        raise UsageError(f"{name} cannot be {problem['input']!r}.", f"{problem['msg']}.") from None
