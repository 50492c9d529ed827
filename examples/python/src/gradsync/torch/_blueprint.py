"""What a deep copy or a pickle of a wrapper needs in order to connect."""

import dataclasses
from typing import Any

import torch.distributed as dist

from gradsync.errors import UsageError
from gradsync.torch._engine import Engine
from gradsync.torch._groups import choose_group
from gradsync.torch._setup import Options

_VERSION = 1
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(["bucket_cap_mb", "bucket_cap_mb_list", "wire_dtype", "deadline", "overlap"]),
    **dict.fromkeys(["bucket_views", "broadcasts_buffers", "shared_memory"], True),
    **dict.fromkeys(["main_grad", "weighted", "init_sync", "postpones_buffers"], False),
    "buffer_rules": {},
    "sync_bare_module": None,
    "check_replicas": True,
}


class Blueprint:
    """A wrapper's options. A deep copy keeps its process group, and a pickle takes the default."""

    def __init__(
        self,
        settings: dict[str, Any] | None = None,
        on_default: bool = True,
        version: int = _VERSION,
    ) -> None:
        self._settings = settings or {}
        self._on_default = on_default
        self._version = version
        self._group: Any = None

    @staticmethod
    def of(engine: Engine) -> "Blueprint | None":
        if engine.closed:
            return None
        options, group = engine.options, engine.options.process_group
        settings = {
            field.name: getattr(options, field.name) for field in dataclasses.fields(options)
        }
        del settings["process_group"]
        if options.min_ranks is None:  # so that earlier releases can read it
            del settings["min_ranks"]
        blueprint = Blueprint(settings, on_default=group is None or group is dist.group.WORLD)
        blueprint._group = None if blueprint._on_default or engine.member else group
        return blueprint

    def options(self) -> Options:
        if self._version > _VERSION:
            raise UsageError("a later gradsync has saved this wrapper. Wrap its .module again.")
        if "min_ranks" in self._settings:
            raise UsageError(
                "a copy of a wrapper with min_ranks has no job. Wrap its .module again."
            )
        if self._group is None and not self._on_default:
            raise UsageError(
                "this wrapper was saved on another process group than the default one, so it "
                "cannot find its peers. Wrap its .module again."
            )
        return Options(process_group=choose_group(self._group, None), **_DEFAULTS | self._settings)

    def __deepcopy__(self, _memo: Any) -> "Blueprint":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Blueprint, (self._settings, self._on_default, self._version)
