"""Zero-bubble schedules of `torch.distributed.pipelining`.

They take a stage's weight gradients with `autograd.grad` and add them to `.grad` themselves, so no
backward pass ends the step. It ends after the stage's last such pass instead.
"""

import functools
import sys
from typing import Any

from gradsync.torch._surface import DdpSurface


def follow_weight_passes() -> None:
    """It does nothing until the user has imported the schedules."""
    if (module := sys.modules.get("torch.distributed.pipelining.stage")) is not None:
        _wrap(module._PipelineStageBase)


@functools.cache
def _wrap(stage_class: Any) -> None:
    original = stage_class.backward_weight_one_chunk

    @functools.wraps(original)
    def weight_pass(stage: Any, bwd_chunk_id: int, last_backward: bool = False) -> Any:
        engine: Any = stage.submod._engine if isinstance(stage.submod, DdpSurface) else None
        steps = None if engine is None else engine.steps
        result = original(stage, bwd_chunk_id, last_backward=last_backward)
        is_last = engine is not None and last_backward and stage.has_backward
        if is_last and engine.steps == steps and engine.is_open():
            engine.handle.take_part()  # with the weight that the user has set, if any
            stage.submod._experts.take_part()
        return result

    stage_class.backward_weight_one_chunk = weight_pass
