"""Calls the C library from Python with ctypes: softmax regression in NumPy, on thread ranks.

    python3 train.py PATH/TO/libgradsync.so

It exits with 0 if the ranks reach the weights of one process.
"""

import ctypes
import sys
import traceback
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

RANKS, STEPS, BATCH, FEATURES, CLASSES = 3, 40, 16, 10, 4
F64, MEAN = 1, 1
BIAS_AT = FEATURES * CLASSES


class Parameter(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("name", c_char_p),
        ("shape", POINTER(c_int64)),
        ("dimensions", c_size_t),
        ("dtype", c_int),
        ("frozen", c_int),
        ("data", c_void_p),
        ("gradient", c_void_p),
        ("in_block", c_int64),
        ("block_offset", c_size_t),
    )


class View(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("data", POINTER(c_double)),
        ("count", c_size_t),
        ("dtype", c_int),
        ("on_gpu", c_int),
    )


class ErrorStart(ctypes.Structure):
    """The first fields of gradsync_error, which gradsync owns."""

    _fields_ = (("struct_size", c_size_t), ("status", c_int), ("message", c_char_p))


class GradsyncError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


library = ctypes.CDLL(sys.argv[1])
library.gradsync_last_error.restype = POINTER(ErrorStart)


def call(name: str, *arguments: Any) -> None:
    if status := getattr(library, f"gradsync_{name}")(*arguments):
        raise GradsyncError(status, library.gradsync_last_error().contents.message.decode())


def backward(weights: Any, gradients: Any, batch: int) -> float:
    """Adds to the flat `gradients`, and returns the loss."""
    x = np.random.default_rng(batch).normal(size=(BATCH, FEATURES))
    labels = np.eye(CLASSES)[x[:, :CLASSES].argmax(axis=1)]
    scores = np.exp(x @ weights[:BIAS_AT].reshape(FEATURES, CLASSES) + weights[BIAS_AT:])
    chances = scores / scores.sum(axis=1, keepdims=True)
    gradients[:BIAS_AT] += (x.T @ (chances - labels)).ravel() / BATCH
    gradients[BIAS_AT:] += (chances - labels).mean(axis=0)
    return float(-np.log((chances * labels).sum(axis=1)).mean())


def build_reducer(backend: c_void_p) -> c_void_p:
    model, reducer = c_void_p(), c_void_p()
    call("model_create", byref(model))
    try:
        for name, shape, at in (
            (b"weight", (FEATURES, CLASSES), 0),
            (b"bias", (CLASSES,), BIAS_AT),
        ):
            extents = (c_int64 * len(shape))(*shape)
            parameter = Parameter(ctypes.sizeof(Parameter), name, extents, len(shape), F64)
            parameter.in_block, parameter.block_offset = 1, at
            call("model_add", model, byref(parameter), None)
        call("model_add_metric", model, b"loss", MEAN, None)
        call("reducer_create", backend, model, None, byref(reducer))
    finally:
        library.gradsync_model_destroy(model)
    return reducer


def train(reducer: c_void_p, rank: int) -> int:
    block = View(ctypes.sizeof(View))
    call("block", reducer, byref(block))
    gradients = np.ctypeslib.as_array(block.data, (block.count,))  # no copy
    weights, loss = np.zeros(block.count), c_double()
    for step in range(STEPS):
        mine = backward(weights, gradients, step * RANKS + rank)
        call("set_metric", reducer, c_size_t(0), c_double(mine))
        call("finish", reducer, None)
        weights -= gradients
        call("clear", reducer, None)
    call("get_metric", reducer, c_size_t(0), byref(loss), None)

    alone, losses = np.zeros(block.count), []
    for step in range(STEPS):
        total = np.zeros(block.count)
        losses = [backward(alone, total, step * RANKS + each) for each in range(RANKS)]
        alone -= total / RANKS
    difference = max(np.abs(weights - alone).max(), abs(loss.value - np.mean(losses)))
    if rank == 0:
        print(f"loss {loss.value:.4f}, within {difference:.0e} of one process", flush=True)
    return 0 if difference < 1e-12 else 1


def rank_main(backend: int, _context: int | None) -> int:
    # ctypes would swallow an exception, so each becomes a result.
    try:
        reducer = build_reducer(c_void_p(backend))
        try:
            return train(reducer, library.gradsync_rank(reducer))
        finally:
            library.gradsync_reducer_destroy(reducer)
    except GradsyncError as error:
        return error.status
    except BaseException:
        traceback.print_exc()
        return 1


if __name__ == "__main__":
    # The interpreter must know of a fork, so the ranks are threads. ctypes releases its lock.
    call("run_threads", RANKS, ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)(rank_main), None)
