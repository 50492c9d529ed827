"""One rank of a chaos job: an ordinary training loop that logs what it sees."""

import functools
import itertools
import os
import time

import torch
import torch.distributed as dist
from chaos_training import Training, loss
from gradsync import errors
from gradsync.torch import DistributedDataParallel


def train(settings, controls, log, process):
    """`process` counts the job's processes. All but the first start with wrong parameters."""
    write = functools.partial(log.write, process=process, rank=int(os.environ["RANK"]))
    training = Training(seed=process)
    while not controls.go:
        time.sleep(0.01)
    try:
        model = DistributedDataParallel(
            training.module,
            min_ranks=settings.min_ranks,
            deadline=settings.deadline,
            shared_memory=settings.layout != "gloo",
            bucket_cap_mb=0.004,
        )
        membership = model.membership
        membership.register(progress=training.progress)
        membership.on_change(
            lambda c: write("change", ranks=c.ranks, lost=c.lost, joined=c.joined, step=c.step)
        )
        plain = (membership.step for _ in itertools.count())
        for step in membership.range(1 << 30) if settings.uses_range else plain:
            training.optimizer.zero_grad()
            loss(model, step, membership.rank).backward()
            report = model.report()
            training.update(len(report.ranks) if report.outcome == "reduced" else 0)
            write(
                "step",
                step=step,
                reported_step=report.step,
                outcome=report.outcome,
                ranks=list(report.ranks),
                digest=training.digest(),
                **training.numbers(),
            )
            if settings.uses_group and step % 3 == 0:
                bits = torch.tensor([1 << membership.rank])
                dist.all_reduce(bits, group=model.process_group)
                write("sum", step=step, ranks=[k for k in range(63) if int(bits) >> k & 1])
            if step >= controls.last_step:
                break
            time.sleep(controls.pause)
        model.close()
        write("finished")
    except errors.JoinError as error:
        write("stopped", digest=None, message=str(error))
    except errors.MembershipError as error:
        write("stopped", digest=training.digest(), message=str(error))
        time.sleep(0.3 * (process % 2))  # some would save a checkpoint now
