"""A tensor of optimizer state of which this rank has a part, for `torch.distributed.checkpoint`."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from gradsync.errors import UsageError

aten = torch.ops.aten


class StateShard(torch.Tensor):
    """It has the whole tensor's shape. `local` is this rank's box of it, or `None`."""

    local: torch.Tensor | None
    offsets: torch.Size
    parameter: str
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(
        parameter: str,
        shape: Sequence[int],
        like: torch.Tensor,
        local: torch.Tensor | None,
        offsets: Sequence[int] = (),
    ) -> torch.Tensor:
        made = torch.Tensor._make_wrapper_subclass(
            StateShard, tuple(shape), dtype=like.dtype, device=like.device
        )
        made.parameter, made.local, made.offsets = parameter, local, torch.Size(offsets)
        return made

    def refuse(self, what: str) -> NoReturn:
        raise UsageError(
            f"{what} cannot use the optimizer's state for {self.parameter!r}, of which other ranks "
            "hold parts. Call consolidate_state_dict() on every rank before each state_dict(), or "
            "save with torch.distributed.checkpoint.",
            parameters=[self.parameter],
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a shard of state for {self.parameter!r}, of {list(self.shape)}>"

    def __reduce_ex__(self, _protocol: Any) -> NoReturn:
        self.refuse("pickling")

    def __deepcopy__(self, _memo: Any) -> torch.Tensor:
        return self.clone()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        leaves = torch.utils._pytree.tree_leaves([args, kwargs])
        self = next(leaf for leaf in leaves if isinstance(leaf, cls))
        local = self.local
        if local is None:
            local = torch.empty(0, dtype=self.dtype, device=self.device)
        if func.overloadpacket in (aten.detach, aten.alias, aten.clone, aten._to_copy):
            local = func(local, **kwargs or {})
        elif func.overloadpacket is aten.new_empty and list(args[1]) == list(self.shape):
            local = func(local, local.shape, **kwargs or {})  # `async_save` begins its copy so
        else:
            self.refuse(str(func.overloadpacket))
        held = None if self.local is None else local
        return cls.of(self.parameter, self.shape, local, held, self.offsets)

    # What `torch.distributed.checkpoint` looks for

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [] if self.local is None else [ChunkStorageMetadata(self.offsets, self.local.shape)]

    def __create_write_items__(self, fqn: str, _self: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties(dtype=self.dtype)
        return [
            WriteItem(
                MetadataIndex(fqn, self.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, _index: object) -> torch.Tensor | None:
        return self.local
