"""The device "sim": PyTorch tensors and streams on the simulated CUDA runtime of tests/sim.

After `install` this module is also `torch.sim`, with what the tests need of `torch.cuda`. A fault
of the simulator prints its message and ends the process, unless it is being collected.
"""

import contextlib
import ctypes
import os
import sys
from ctypes import c_bool, c_char_p, c_int, c_int64, c_uint64, c_void_p

import torch
import torch.distributed as dist
from gradsync.torch import _gpu

SCHEDULES = ("lazy", "eager", "random")  # in the order of the C++ enum

_SIGNATURES = {  # the result, and then the arguments
    "register_device": (None,),
    "configure": (None, c_int, c_bool, c_bool),
    "run_queued_work": (None,),
    "judge_releases": (None,),
    "counts": (c_char_p,),
    "nccl_config": (c_char_p,),
    "collect_faults": (c_char_p, c_bool),
    "watch_waits": (c_char_p, c_bool, c_char_p),
    "get_generator": (None, c_void_p),
    "set_generator": (None, c_uint64, c_uint64),
    "stream_id": (c_int64, c_void_p),
    "is_capturing": (c_bool, c_int64),
    "pause": (None, c_bool),
    "break_link": (None, c_bool),
    "begin_capture": (c_void_p, c_int64),
    "end_capture": (c_int, c_void_p),
    "replay": (c_int, c_void_p, c_int64),
    "destroy_graph": (None, c_void_p),
    "unique_id": (c_char_p,),
    "attach": (None, c_char_p, c_char_p),
}
_library = None
_initialized = True  # checkpointing saves the generator's state only if it finds this


def install():
    """Once in each process, before its first backward pass. PyTorch cannot undo it."""
    global _library
    _library = ctypes.CDLL(os.environ["GRADSYNC_SIM_LIBRARY"])
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(_library, f"sim_{name}")
        function.restype, function.argtypes = result, arguments
    _library.sim_register_device()
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", sys.modules[__name__])
    configure()
    _gpu.BACKENDS["sim"] = ctypes.cast(_library.gradsync_nccl_backend, c_void_p).value


def attach(group):
    """Collective: lets a Gloo group take tensors of the current device, over the simulated NCCL."""
    unique_id = [_library.sim_unique_id()]
    with torch.device("cpu"):
        dist.broadcast_object_list(unique_id, group=group, group_src=0, device=torch.device("cpu"))
    _library.sim_attach(group.group_name.encode(), unique_id[0])


# The simulator's controls


def configure(schedule="random", sizes_only=False, in_progress=False):
    """See `sim::Config`. Choose `sizes_only` before the first tensor is made."""
    _library.sim_configure(SCHEDULES.index(schedule), sizes_only, in_progress)


def run_queued_work():
    """Runs what can run, so that its faults come up. It orders nothing and counts as no wait."""
    _library.sim_run_queued_work()
    _library.sim_judge_releases()


def counts():
    """`sim::Counts` of the current device. Bytes count once their work has run."""
    return {name: int(value) for name, value in map(str.split, _lines(_library.sim_counts()))}


def nccl_config():
    """Some fields of the newest communicator's `ncclConfig_t`, as text."""
    return dict(map(str.split, _lines(_library.sim_nccl_config())))


@contextlib.contextmanager
def collecting_faults():
    """Gives a list, which has the messages of the first faults when the block ends."""
    faults = []
    _library.sim_collect_faults(True)
    try:
        yield faults
    finally:
        run_queued_work()
        faults += _lines(_library.sim_collect_faults(False))


def pause(paused):
    """While the current device is paused, none of its work runs."""
    _library.sim_pause(paused)


def break_link(hangs):
    """The current device's next collective ends in an asynchronous error."""
    _library.sim_break_link(hangs)


@contextlib.contextmanager
def watching_waits(drop=""):
    """Gives a list, which has the sites in gradsync's extension where a stream waited for another
    when the block ends. The waits whose site begins with `drop` are ignored."""
    sites = []
    _library.sim_watch_waits(True, drop.encode())
    try:
        yield sites
    finally:
        sites += _lines(_library.sim_watch_waits(False, b""))


def _lines(text):
    return text.decode().splitlines()


# As in torch.cuda

current_device = torch.accelerator.current_device_index
set_device = torch.accelerator.set_device_index
current_stream = torch.accelerator.current_stream
set_stream = torch.accelerator.set_stream
synchronize = torch.accelerator.synchronize


def is_available():
    return True


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def device_count():
    return int(os.environ.get("GRADSYNC_SIM_DEVICES", "8"))


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def _index(which):
    index = which if which is None or isinstance(which, int) else torch.device(which).index
    return current_device() if index is None else index


def device(which):
    return torch.accelerator.device_index(_index(which))


def Stream(device=None, priority=0):
    return torch.Stream(torch.device("sim", _index(device)), priority=priority)


def _stream_with(stream_id, device):
    return torch.Stream(stream_id, _index(device), current_stream().device_type)


def ExternalStream(handle, device=None):
    return _stream_with(_library.sim_stream_id(handle), device)


def default_stream(device=None):
    return _stream_with(0, device)


def Event(enable_timing=False):
    return torch.Event("sim", enable_timing=enable_timing)


@contextlib.contextmanager
def stream(chosen):
    before = current_stream()
    set_stream(chosen or before)
    try:
        yield
    finally:
        set_stream(before)


def manual_seed_all(seed):
    _library.sim_set_generator(seed, 0)


def get_rng_state(device=None):
    """The devices of one process share a generator."""
    state = torch.empty(2, dtype=torch.int64, device="cpu")
    _library.sim_get_generator(state.data_ptr())
    return state


def set_rng_state(state, device=None):
    _library.sim_set_generator(*state.tolist())


def is_current_stream_capturing():
    return _library.sim_is_capturing(current_stream().stream_id)


class Graph:
    """As `torch.cuda.CUDAGraph`. It owns the memory that was allocated in its capture."""

    _handle = None

    def capture_begin(self):
        self.reset()
        self._handle = _library.sim_begin_capture(current_stream().stream_id)
        if self._handle is None:
            raise RuntimeError("the default stream, or one in a capture, cannot be captured")

    def capture_end(self):
        _check(_library.sim_end_capture(self._handle), "ending the capture")

    def replay(self):
        _check(_library.sim_replay(self._handle, current_stream().stream_id), "a replay")

    def reset(self):
        if self._handle is not None:
            _library.sim_destroy_graph(self._handle)
        self._handle = None

    __del__ = reset


CUDAGraph = Graph
_use_stream = stream


@contextlib.contextmanager
def graph(target, stream=None):
    """Captures in the global mode, on a side stream, after a wait for the device."""
    synchronize()
    with _use_stream(stream or Stream()):
        target.capture_begin()
        try:
            yield
        finally:
            target.capture_end()


def _check(status, what):
    if status != 0:
        raise RuntimeError(f"{what} failed with the simulated CUDA error {status}")
