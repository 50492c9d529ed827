"""With `min_ranks`, a job starts in a store that holds no other, or is refused by name."""

import os
import signal
import time

import pytest
import ranks
import torch
from elastic_job import FORK, Job, batch, checked_step, die, twin_of, wrap
from gradsync import JoinError, MembershipError, UsageError
from ranks import mlp


def test_one_store_serves_one_job_after_another():
    def main(rank):
        model = wrap(mlp())
        result = checked_step(model, 0, twin_of(model.module))
        model.close()
        return result

    def late(words, **options):
        def main(_rank):
            with pytest.raises(JoinError, match=words):
                wrap(mlp(), **options)

        return main

    with Job(2) as job:
        job.result(job.start(late(r"It lacks rank 0 \(of 2\)", deadline=0.5), 1))
        for _ in range(2):
            assert job.common_result(job.start_all(main)) == (0, "reduced", [0, 1])
        job.result(job.start(late("has finished", deadline=0.5), 1, TORCHELASTIC_RESTART_COUNT="1"))


def test_ranks_that_all_exit_with_an_error_start_again():
    def main(_rank):
        model = wrap(mlp())
        result = checked_step(model, 0, twin_of(model.module))
        model.close()  # as at exit, where the status is not known
        return result

    with Job(2) as job:
        job.common_result(job.start_all(main))
        again = job.start_all(main, TORCHELASTIC_RESTART_COUNT="1")
        assert job.common_result(again) == (0, "reduced", [0, 1])


def test_a_newcomer_whose_job_has_died_starts_no_other():
    started, has_come = FORK.Event(), FORK.Event()

    def founder(_rank):
        _model = wrap(mlp(), min_ranks=1)
        started.set()
        has_come.wait()
        die()

    def newcomer(_rank):
        model = wrap(mlp(), min_ranks=1)
        has_come.set()
        time.sleep(0.5)
        with pytest.raises(JoinError, match="has since ended"):
            model(batch(0, 0))

    with Job(1) as job:
        job.start_all(founder)
        assert started.wait(ranks.PATIENCE)
        job.result(job.start(newcomer, 0))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_job_without_its_first_ranks_stops_with_its_store(fault):
    """Those could otherwise start a second job in a restarted store."""
    started, is_alone = FORK.Event(), FORK.Event()

    def train(model, rank):
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        for step in model.membership.range(10**6):
            checked_step(model, step, twin_of(model.module))
            optimizer.step()
            started.set()
            if model.report().ranks == [0, 1] and rank == 0:
                die()
            if model.report().ranks == [1]:
                is_alone.set()

    def main(rank):
        with pytest.raises(MembershipError, match=r"store .* is out of reach"):
            train(wrap(mlp(), min_ranks=1, deadline=5), rank)

    with Job(1) as job:
        job.start_all(main)
        assert started.wait(ranks.PATIENCE)
        newcomer = job.start(main, 1)
        assert is_alone.wait(ranks.PATIENCE)
        os.kill(job.store.pid, fault)
        job.result(newcomer)


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"GRADSYNC_STORE": "localhost"}, "host:port"),
        ({"GRADSYNC_STORE": ""}, "no store to meet in"),
        ({"RANK": "first"}, "whole number in RANK"),
    ],
)
def test_a_bad_environment_is_named(variables, words):
    def main(_rank):
        with pytest.raises(UsageError, match=words):
            wrap(mlp())

    with Job(2) as job:
        job.result(job.start(main, 0, **variables))
