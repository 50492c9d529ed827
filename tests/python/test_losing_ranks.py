"""With `min_ranks`, the survivors of a fault go on with the right gradients, or stop by name."""

import os
import signal
import time

import pytest
import ranks
import torch
import torch.distributed as dist
from elastic_job import FORK, Job, batch, bits, checked_step, die, twin_of, wrap
from gradsync import MembershipError, MismatchError, PeerError, UsageError
from gradsync.torch import MasterWeights, ShardedOptimizer
from ranks import BoomError, D, Net, boom, linear, loss, mlp, on_ranks
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer


def with_buffers():
    return nn.Sequential(linear(), nn.BatchNorm1d(D), nn.Tanh(), linear())


def log_of(steps, dropped, before, after):
    return [
        (step, "dropped", [])
        if step == dropped
        else (step, "reduced", after if step > dropped else before)
        for step in range(steps)
    ]


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("victim", "moment", "options"),
    [
        (0, "forward", {}),
        (1, "backward", {}),
        (0, "backward", {"shared_memory": False}),
        (2, "forward", {"gradient_as_bucket_view": False, "shared_memory": False}),
    ],
)
def test_a_death_costs_one_step(victim, moment, options):
    def main(rank):
        module = with_buffers()
        twin, model = twin_of(module), wrap(module, **options)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        changes, log = [], []
        model.membership.on_change(changes.append)
        for step in range(7):
            if (rank, step) == (victim, 3):
                if moment == "forward":
                    die()
                module[0].weight.register_hook(lambda _: die())
            log.append(checked_step(model, step, twin, tol=1e-3))
            optimizer.step()
        return log, changes, bits(module.state_dict(), optimizer.state_dict())

    survivors = [rank for rank in range(3) if rank != victim]
    with Job(3) as job:
        processes = job.start_all(main)
        log, changes, _ = job.common_result(processes[rank] for rank in survivors)
    assert log == log_of(7, 3, [0, 1, 2], survivors)
    assert [(c.step, c.ranks, c.lost, c.joined) for c in changes] == [(4, survivors, [victim], [])]


@on_ranks(3, lost=[0])
def test_it_takes_the_ranks_and_the_store_of_the_process_group(me):
    module = mlp()
    twin, model = twin_of(module), wrap(module)
    with me.logged() as lines:
        log = []
        for step in range(4):
            if (me.rank, step) == (0, 1):
                die()
            log.append(checked_step(model, step, twin))
    assert log == log_of(4, 1, [0, 1, 2], [1, 2])
    assert any("from step 2 the job has ranks 1, 2. It has lost rank 0." in line for line in lines)


@on_ranks(3, lost=[0])
def test_a_wrapper_without_peers_may_stand_beside_it(me):
    _lone = me.wrap(mlp(), process_group=[dist.new_group([rank]) for rank in range(3)][me.rank])
    module = mlp()
    twin, model = twin_of(module), wrap(module)
    if me.rank == 0:
        die()
    if me.rank == 1:  # so that the other waits long for the new reducer
        replace = model._engine.replace_reducer
        model._engine.replace_reducer = lambda members: time.sleep(1.5) or replace(members)
    assert [checked_step(model, step, twin) for step in range(2)] == log_of(2, 0, [], [1, 2])


def test_a_rank_that_dies_in_the_recovery_costs_no_further_step():
    def main(rank):
        module = mlp()
        twin, model = twin_of(module), wrap(module, min_ranks=1)
        log = []
        for step in range(4):
            if (rank, step) == (0, 1):
                die()
            if (rank, step) == (1, 1):
                model._engine.broadcast_buffers = lambda _root: die()
            log.append(checked_step(model, step, twin))
        return log

    with Job(3) as job:
        assert job.result(job.start_all(main)[2]) == log_of(4, 1, [0, 1, 2], [2])


def test_scalers_sparse_tables_and_accumulation_pass_a_dropped_step():
    def main(rank):
        module = Net(
            lambda m, x: m.top(m.table(x)), table=nn.Embedding(9, D, sparse=True), top=linear()
        )
        model = wrap(module, min_ranks=1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler("cpu")
        moved = []
        for step in range(4):
            if (rank, step) == (1, 1):
                die()
            before = bits(module.state_dict())
            optimizer.zero_grad()
            with model.no_sync():
                scaler.scale(loss(model(torch.tensor([rank])))).backward()
            scaler.scale(loss(model(torch.tensor([step])))).backward()
            scaler.step(optimizer)
            scaler.update()
            moved.append(bits(module.state_dict()) != before)
        return moved, bits(module.state_dict())

    with Job(3) as job:
        moved, _ = job.common_result(job.start_all(main)[::2])
    assert moved == [True, False, True, True]


@pytest.mark.any_device
def test_main_grads_are_dropped_and_go_on():
    def main(rank):
        module = mlp()
        twin, model = twin_of(module), wrap(module, main_grad=True, wire_dtype=torch.bfloat16)
        masters = MasterWeights(model)
        optimizer = torch.optim.Adam(masters.parameters())
        log = []
        for step in range(4):
            if (rank, step) == (1, 2):
                die()
            log.append(checked_step(model, step, twin, lambda p: p.main_grad, 2e-2))
            masters.step(optimizer)
        return log, bits(module.state_dict(), optimizer.state_dict())

    with Job(3) as job:
        log, _ = job.common_result(job.start_all(main)[::2])
    assert log == log_of(4, 2, [0, 1, 2], [0, 2])


def test_a_pass_that_raises_and_a_rank_without_data_keep_their_numbers():
    def main(rank):
        module = mlp()
        twin, model = twin_of(module), wrap(module)
        if rank == 0:
            die()
        with pytest.raises(BoomError):  # in the step that the death drops
            loss(model(boom(batch(rank, 0).requires_grad_()))).backward()
        outcomes = [model.report().outcome]
        model.abandon() if rank == 2 else loss(model(batch(rank, 1))).backward()
        outcomes += [model.report().outcome, model.report().abandoned_by]
        assert "abandoned by rank 2." in str(model.report())
        model.take_part() if rank == 1 else loss(model(batch(rank, 2))).backward()
        twin.load_state_dict(module.state_dict())
        loss(twin(batch(2, 2))).backward()
        ranks.assert_close(module[0].weight.grad, twin[0].weight.grad, 1e-5)
        return outcomes

    with Job(3) as job:
        assert job.common_result(job.start_all(main)[1:]) == ["dropped", "abandoned", [2]]


def train_until_stopped(model, fault):
    """Returns the error, once the parameters are found to be those of the last whole step."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    twin = twin_of(model.module)
    with pytest.raises(MembershipError) as caught:  # noqa: PT012
        for step in range(4):
            fault(step)
            before = bits(model.state_dict())
            checked_step(model, step, twin)
            optimizer.step()
    optimizer.step()
    assert bits(model.state_dict()) == before
    with pytest.raises(MembershipError):
        model(batch(0, 0))
    with torch.no_grad():
        model(batch(0, 0))
    return str(caught.value)


def test_below_min_ranks_the_rest_stop_with_whole_parameters():
    def main(rank):
        fault = lambda step: (rank, step) == (2, 2) and die()  # noqa: E731
        return train_until_stopped(wrap(mlp(), min_ranks=3), fault)

    with Job(3) as job:
        for process in job.start_all(main)[:2]:
            assert "only ranks 0, 1 of ranks 0, 1, 2 can go on, and min_ranks is 3" in job.result(
                process
            )


def test_half_of_the_ranks_are_no_majority_while_the_others_may_live():
    def main(rank):
        fault = lambda step: (rank, step) == (1, 2) and os.kill(os.getpid(), signal.SIGSTOP)  # noqa: E731
        return train_until_stopped(wrap(mlp(), min_ranks=1, deadline=3), fault)

    with Job(2) as job:
        assert "no majority of the 2" in job.result(job.start_all(main)[0])


def test_a_stalled_rank_is_voted_out_and_harms_nobody_when_it_wakes():
    went_on, woke = FORK.Event(), FORK.Event()

    def main(rank):
        module = mlp()
        twin, model = twin_of(module), wrap(module, deadline=3)
        if rank == 0:
            error = train_until_stopped(model, lambda step: step == 2 and went_on.wait())
            woke.set()
            return error
        optimizer, log = torch.optim.SGD(model.parameters(), lr=0.1), []
        while not log or not dist_min(model, woke.is_set()):
            log.append(checked_step(model, len(log), twin))
            optimizer.step()
            if len(log) > 3:
                went_on.set()
        return log, bits(module.state_dict())

    def dist_min(model, flag):
        flag = torch.tensor(int(flag))
        if model.membership.ranks == [1, 2]:
            dist.all_reduce(flag, dist.ReduceOp.MIN, group=model.process_group)
        return bool(flag)

    with Job(3) as job:
        processes = job.start_all(main)
        assert "voted out" in job.result(processes[0])
        log, _ = job.common_result(processes[1:])
    assert log == log_of(len(log), 2, [0, 1, 2], [1, 2])


def test_the_loss_of_the_store_matters_only_at_the_next_fault(capfd):
    store_is_gone = FORK.Event()
    started = FORK.Barrier(4)

    def main(rank):
        def fault(step):
            if step == 0:
                started.wait()
                store_is_gone.wait()
            if (rank, step) == (1, 3):
                time.sleep(2)
                die()

        return train_until_stopped(wrap(mlp()), fault)

    with Job(3) as job:
        processes = job.start_all(main)
        started.wait(ranks.PATIENCE)
        job.store.kill()
        store_is_gone.set()
        assert "store in which the job's ranks agree is out of reach" in job.result(processes[0])
    assert 1 <= capfd.readouterr().err.count("the job's store has failed") <= 3


@pytest.mark.any_device
def test_the_wrappers_process_group_outlives_a_rank():
    def main(rank):
        module = mlp()
        twin, model = twin_of(module), wrap(module)
        group, seen = model.process_group, []

        def total(op=dist.ReduceOp.SUM):
            value = ranks.to_device(torch.tensor(10.0**rank, device="cpu"))
            dist.all_reduce(value, op, group=group)
            return value.item()

        def gather():
            values = [None] * dist.get_world_size(group)
            with torch.device("cpu"):
                dist.all_gather_object(values, f"rank {rank}", group=group)
            return values

        seen += [total(), gather()]
        if rank == 0:
            die()
        seen += [total(dist.ReduceOp.AVG), model.membership.ranks]
        if rank == 1:
            die()
        with pytest.raises(PeerError, match=r"lost ranks \[1\]"):
            gather()
        value = torch.tensor([rank], device="cpu")
        dist.broadcast(value, src=3, group=group)
        dist.barrier(group)
        seen += [gather(), value.item(), [checked_step(model, step, twin) for step in range(2)]]
        assert group.rank() == rank - 2
        with pytest.raises(UsageError, match="cannot do send"):
            group.send([value], 0, 0)
        with pytest.raises(MismatchError, match="all_reduce"):
            dist.all_reduce(torch.zeros(rank, device="cpu"), group=group)
        return seen

    with Job(4) as job:
        assert job.common_result(job.start_all(main)[2:]) == [
            1111,
            ["rank 0", "rank 1", "rank 2", "rank 3"],
            370,
            [1, 2, 3],
            ["rank 2", "rank 3"],
            3,
            log_of(2, 0, [], [2, 3]),
        ]


@on_ranks(2)
def test_what_would_be_lost_with_a_rank_is_refused(me):
    for wrong in (0, 3, 1.5, True):
        with pytest.raises(UsageError, match="min_ranks is"):
            wrap(mlp(), min_ranks=wrong)
    with pytest.raises(MismatchError, match="min_ranks 1, but rank 1 has min_ranks 2"):
        wrap(mlp(), min_ranks=1 + me.rank)
    with pytest.raises(UsageError, match="expert_groups"):
        wrap(mlp(), expert_groups={"0.*": None})
    with pytest.raises(UsageError, match="the SyncBatchNorm '1'"):
        wrap(nn.SyncBatchNorm.convert_sync_batchnorm(with_buffers()))
    module = mlp()
    module._ddp_params_and_buffers_to_ignore = ["2.bias"]
    with pytest.raises(UsageError, match=r"the ignored '2\.bias'"):
        wrap(module)

    model = wrap(mlp())
    copy = twin_of(model)
    for words, attempt in {
        "ShardedOptimizer": lambda: ShardedOptimizer(model.parameters(), torch.optim.Adam),
        "a communication hook": lambda: model.register_comm_hook(None, print),
        "ZeroRedundancyOptimizer": ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.Adam
        ).step,
        "join": model.join,
        "a second wrapper": lambda: me.wrap(mlp()),
        "a copy of a wrapper": lambda: loss(copy(batch(0, 0))).backward(),
        "cannot be changed in place": lambda: model.membership.register(epoch=3),
        "not plain data": lambda: model.membership.register(loader={"range": iter([])}),
    }.items():
        with pytest.raises(UsageError, match=words):
            attempt()
    with pytest.raises(MismatchError, match=r"has range\(1, 9\)"):
        next(model.membership.range(me.rank, 9))
    assert checked_step(model, 0, twin_of(model.module)) == (0, "reduced", [0, 1])

    model.close()
    plain = me.wrap(mlp())
    loss(plain(me.batch(0))).backward()
    assert (plain.membership, plain.report().ranks) == (None, [0, 1])
