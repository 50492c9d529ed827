"""The Python module of examples/dlpack, with NumPy as the framework."""

import gc
import unittest
import weakref
from concurrent.futures import ThreadPoolExecutor

import gradsync_dlpack as gs
import numpy as np
from numpy.testing import assert_array_equal


def on_ranks(ranks, body):
    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(body, gs.threads(ranks)))


def alone(**parameters):
    return gs.Reducer(parameters, gs.threads(1)[0])


class Unversioned:
    """A producer from before DLPack 1.0."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class Module(unittest.TestCase):
    def test_ranks_get_the_mean_whatever_the_strides(self):
        base = np.arange(48, dtype=np.float32).reshape(6, 8)
        views = [
            base[:3, :4],
            base[::-2, 1::2],
            base.T[2:5, :4],
            np.broadcast_to(base[0, :4], (3, 4)),
        ]

        def body(backend):
            parameters = {"w": np.zeros((3, 4), np.float32, order="F"), "idle": np.zeros(2)}
            reducer = gs.Reducer(parameters, backend)
            reducer.add("w", views[backend.rank])
            self.assertEqual(reducer.finish().unused, ["idle"])
            self.assertIsNone(reducer.gradient("idle"))
            return np.from_dlpack(reducer.gradient("w"))

        for mean in on_ranks(4, body):
            assert_array_equal(mean, sum(views) / 4, strict=True)
            self.assertTrue(mean.flags.f_contiguous)

    def test_main_grad_keeps_what_a_16_bit_sum_would_lose(self):
        reducer = gs.Reducer({"w": np.zeros(1, np.float16)}, gs.threads(1)[0], main_grad=True)
        for value in (2048, 1):
            reducer.add("w", np.full(1, value, np.float16))
        reducer.finish()
        assert_array_equal(np.from_dlpack(reducer.gradient("w")), np.float32([2049]), strict=True)

    def test_a_steady_step_overlaps_and_a_surprise_is_repaired(self):
        one = np.ones(4)
        reducer = alone(w=one)
        for uses in (1, 1, 1, 2):
            reducer.clear()
            for _ in range(uses):
                reducer.add("w", one)
            report = reducer.finish()
        self.assertEqual((report.step, report.overlapped, report.late), (3, [True], ["w"]))
        assert_array_equal(np.from_dlpack(reducer.gradient("w")), 2 * one)

    def test_drift_is_found_and_a_broadcast_mends_it(self):
        def body(backend):
            weight = np.full(3, float(backend.rank))
            reducer = gs.Reducer({"w": weight}, backend)
            self.assertRaisesRegex(gs.DriftError, "'w'", reducer.check_replicas)
            reducer.broadcast_parameters(root=1)
            return weight

        assert_array_equal(on_ranks(2, body), np.ones((2, 3)))

    def test_a_read_only_parameter_is_not_overwritten(self):
        def body(backend):
            weight = np.full(3, float(backend.rank))
            weight.flags.writeable = False
            reducer = gs.Reducer({"w": weight}, backend)
            self.assertRaisesRegex(gs.UsageError, "'w'", reducer.broadcast_parameters)
            return weight[0]

        self.assertEqual(on_ranks(2, body), [0, 1])

    def test_unversioned_producers_and_consumers_work(self):
        reducer = alone(w=Unversioned(np.zeros(2)))
        reducer.add("w", Unversioned(np.array([1.0, 2.0])))
        reducer.finish()
        self.assertIn('"dltensor"', repr(reducer.gradient("w").__dlpack__()))
        assert_array_equal(np.from_dlpack(Unversioned(reducer.gradient("w"))), [1, 2])

    def test_parameters_live_as_long_as_the_reducer_and_gradients_are_let_go(self):
        weight, gradient = np.zeros(2), np.ones(2)
        reducer = alone(w=weight)
        reducer.add("w", gradient)
        weight, gradient = weakref.ref(weight), weakref.ref(gradient)
        self.assertIsNotNone(weight())
        self.assertIsNone(gradient())
        del reducer
        gc.collect()
        self.assertIsNone(weight())

    def test_bad_input_is_a_typed_error_and_the_reducer_stays_usable(self):
        reducer = alone(w=np.zeros((2, 3)))
        for error, cause, name, gradient in (
            (gs.UsageError, "no parameter 'v'", "v", np.ones((2, 3))),
            (gs.UsageError, r"'w' has the shape \[6\]", "w", np.ones(6)),
            (gs.UsageError, "'w' has the type int64", "w", np.ones((2, 3), np.int64)),
            (gs.UsageError, "'w'.*fp16", "w", np.ones((2, 3), np.float16)),
            (TypeError, "'w' has no __dlpack__", "w", [1, 2, 3]),
        ):
            self.assertRaisesRegex(error, cause, reducer.add, name, gradient)
        reducer.add("w", np.ones((2, 3)))
        reducer.finish()
        stale = reducer.gradient("w")
        assert_array_equal(np.from_dlpack(stale), np.ones((2, 3)))
        reducer.clear()
        self.assertRaisesRegex(gs.UsageError, "cleared", np.from_dlpack, stale)

    def test_a_backend_serves_one_reducer_and_a_missing_rank_times_out(self):
        ends = gs.threads(2)
        parameters = {"w": np.zeros(1)}
        self.assertRaises(gs.TimeoutError, gs.Reducer, parameters, ends[0], deadline=0.05)
        self.assertRaisesRegex(gs.UsageError, "in use", gs.Reducer, parameters, ends[0])


if __name__ == "__main__":
    unittest.main()
