"""The user's signal handlers run after a reduction, and not in the middle of one."""

import os
import signal
import threading
import time

import pytest
from ranks import D, linear, loss, on_ranks
from torch import nn


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@on_ranks(2)
def test_a_handler_that_saves_and_exits_sees_whole_results(r, number):
    net = nn.Sequential(linear(), nn.BatchNorm1d(D), nn.Tanh())
    model, twin = r.pair(net, deadline=20)
    saved = []

    def save_and_exit(*_):
        saved.extend([net[0].weight.grad.clone(), net[1].running_mean.clone()])
        raise SystemExit

    value = loss(model(r.batch(0)))
    if r.rank == 1:
        signal.signal(number, save_and_exit)
        threading.Timer(0.4, os.kill, (os.getpid(), number)).start()
        with pytest.raises(SystemExit):
            value.backward()
    else:
        time.sleep(1)
        value.backward()
        saved.extend([net[0].weight.grad, net[1].running_mean])
    r.assert_same_bits(saved)
    loss(twin(r.batch(0))).backward()
    r.assert_reduced(model, twin, tol=1e-3)
