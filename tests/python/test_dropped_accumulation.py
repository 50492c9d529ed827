"""Without `no_sync` each pass is a step, so a drop may fall in the middle of an accumulation."""

import warnings

import pytest
import ranks
import torch
from elastic_job import Job, batch, bits, die, twin_of, wrap
from gradsync.torch import MasterWeights
from ranks import loss, mlp

PASSES = 3


def run_on_survivors(main):
    with Job(3) as job:
        return job.common_result(job.start_all(main)[::2])


def backward(model, step, fatal_step):
    if (model.membership.rank, step) == (1, fatal_step):
        die()
    loss(model(batch(model.membership.rank, step))).backward()


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("loop", "fatal_step"),
    [("plain", 0), ("plain", 4), ("plain", 5), ("masters", 4), ("closure", 4), ("two", 3)],
)
def test_no_update_has_only_some_of_its_passes(loop, fatal_step):
    def main(_rank):
        module = mlp()
        twin, model = twin_of(module), wrap(module, main_grad=loop == "masters")
        twin.load_state_dict(module.state_dict())
        masters = MasterWeights(model) if loop == "masters" else None
        parts = [module[:2], module[2:]] if loop == "two" else [masters or module]
        optimizers = [torch.optim.SGD(part.parameters(), lr=0.1) for part in parts]
        reference = torch.optim.SGD(twin.parameters(), lr=0.1)
        for first in range(0, 3 * PASSES, PASSES):
            steps = range(first, first + PASSES)

            def accumulate(steps=steps):
                model.zero_grad()
                for step in steps:
                    backward(model, step, fatal_step)

            with warnings.catch_warnings(record=True, action="always") as caught:
                if loop == "closure":
                    optimizers[0].step(accumulate)
                else:
                    accumulate()
                    for optimizer in optimizers:
                        masters.step(optimizer) if masters else optimizer.step()
            assert any("is skipped" in str(w.message) for w in caught) == (fatal_step in steps[:-1])

            members = [0, 1, 2] if first < fatal_step else [0, 2]
            twin.zero_grad()
            if fatal_step not in steps:
                for step in steps:
                    (sum(loss(twin(batch(r, step))) for r in members) / len(members)).backward()
            reference.step()
            for p, q in zip(module.parameters(), twin.parameters(), strict=True):
                ranks.assert_close(p.detach(), q.detach(), 1e-5, f"after step {steps[-1]}")
        return bits(module.state_dict())

    run_on_survivors(main)


@pytest.mark.parametrize("clears", ["optimizer", "wrapper", "module"])
def test_a_loop_that_skips_the_optimizer_after_a_drop_loses_no_more(clears):
    def main(_rank):
        module = mlp()
        model, optimizer = wrap(module), torch.optim.SGD(module.parameters(), lr=0.1)
        moved = []
        for step in range(4):
            before = bits(module.state_dict())
            {"optimizer": optimizer, "wrapper": model, "module": module}[clears].zero_grad()
            backward(model, step, 1)
            if model.report().outcome == "reduced":
                optimizer.step()
            moved.append(bits(module.state_dict()) != before)
        return moved

    assert run_on_survivors(main) == [True, False, True, True]


@pytest.mark.parametrize("second_death", [False, True])
def test_all_skip_the_update_if_one_rank_has_not_cleared_its_gradients(second_death):
    """Rank 0 gives up the dropped step, and so leaves out its optimizer and `zero_grad`."""

    def main(rank):
        module = mlp()
        model, optimizer = wrap(module), torch.optim.SGD(module.parameters(), lr=0.1)
        moved = []
        for step in range(5):
            before = bits(module.state_dict())
            if (rank, step) == (0, 1):
                model.abandon()
            else:
                if second_death and (rank, step) == (3, 2):  # while the ranks compare their marks
                    model.process_group.gather_rows = lambda *_: die()
                backward(model, step, 1)
                optimizer.step()
                optimizer.zero_grad()
            moved.append(bits(module.state_dict()) != before)
        return moved, bits(module.state_dict())

    with Job(4) as job:
        moved, _ = job.common_result(job.start_all(main)[::2])
    assert moved == [True, False, False, not second_death, True]


def test_all_skip_the_update_if_one_rank_clears_some_gradients_later():
    def main(rank):
        module = mlp()
        model = wrap(module)
        optimizers = [torch.optim.Adam(part.parameters()) for part in (module[:2], module[2:])]
        before = bits(module.state_dict())
        for step in range(3):
            backward(model, step, 0)
            if (rank, step) == (0, 1):
                optimizers[1].zero_grad()
        for optimizer in optimizers:
            optimizer.step()
        assert bits(module.state_dict()) == before

    run_on_survivors(main)


def test_a_loss_scale_stays_equal_if_one_rank_leaves_out_a_dropped_step():
    def main(rank):
        module = mlp()
        model, optimizer = wrap(module), torch.optim.SGD(module.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler("cpu", init_scale=1, growth_interval=1)
        for step in range(4):
            if (rank, step) == (1, 1):
                die()
            optimizer.zero_grad()
            scaler.scale(loss(model(batch(rank, step)))).backward()
            if (rank, step) != (0, 1):
                scaler.step(optimizer)
                scaler.update()
        return scaler.get_scale(), bits(module.state_dict())

    assert run_on_survivors(main)[0] == 2**3


def test_each_drop_is_warned_of_under_pythons_default_filter():
    def main(rank):
        module = mlp()
        model, optimizer = wrap(module), torch.optim.SGD(module[0].parameters(), lr=0.1)
        with warnings.catch_warnings(record=True, action="default") as caught:
            for step in range(4):
                if (rank, step) == (3, 2):
                    die()
                backward(model, step, 0)
                if step % 2:
                    optimizer.step()
        texts = [str(one.message) for one in caught]
        return [sum(words in text for text in texts) for words in ("skip this", "is skipped")]

    with Job(4) as job:
        assert job.common_result(job.start_all(main)[::2]) == [2, 2]


def test_a_layer_that_is_frozen_in_the_dropped_step_skips_its_update_too():
    def main(_rank):
        module = mlp()
        model, optimizer = wrap(module), torch.optim.SGD(module[0].parameters(), lr=0.1)
        before = bits(module.state_dict())
        for step in range(3):
            module[0].requires_grad_(step != 1)
            backward(model, step, 1)
        with pytest.warns(UserWarning, match="is skipped"):
            optimizer.step()
        assert bits(module.state_dict()) == before

    run_on_survivors(main)


@pytest.mark.parametrize("has_optimizer", [False, True])
def test_a_loop_is_warned_if_no_optimizer_holds_some_parameter(has_optimizer):
    def main(_rank):
        module = mlp()
        model, optimizer = wrap(module), torch.optim.SGD(module[0].parameters(), lr=0.1)
        backward(model, 0, 1)
        if has_optimizer:
            optimizer.step()
        backward(model, 1, 1)
        with pytest.warns(UserWarning, match="skip this update"):
            backward(model, 2, 1)

    run_on_survivors(main)
