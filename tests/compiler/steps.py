"""Runs a step that is written in primitives, on the evaluator and on the kernel."""

import numpy as np

from keras_rnn.compiler import assembly
from keras_rnn.compiler import functions as f
from keras_rnn.compiler import primitives as p
from keras_rnn.compiler.evaluation import evaluate
from keras_rnn.compiler.lowering import Lowering
from keras_rnn.kernel import api

ROWS, STEPS = 3, 4


class Case:
    """`function(x, h, weight)` gives the outputs and the new state. `weight(*shape)` makes one.

    The `source` of each leaf is its key in `arrays`.
    """

    def __init__(self, function, x=(6,), h=(6,), dtype="float64", batch=p.ANY_BATCH, mask=None):
        self.random, self.dtype = np.random.default_rng(0), dtype
        self.rows = ROWS if batch == p.ANY_BATCH else batch
        self.rows, self.steps = (self.rows, STEPS) if mask is None else mask.shape
        if isinstance(x, tuple):
            x = self.random.normal(size=(self.rows, self.steps, *x)).astype(dtype)
        self.arrays = {"x": x, "h": self.random.normal(size=(len(x), *h)).astype(dtype)}
        self.leaves, self.mask = {}, mask
        self.computation = step = p.Computation(batch)
        given = step.input(x.shape[2:], x.dtype.name, "x"), step.state(h, dtype)
        *step.outputs, new_state = function(*given, self.weight)
        step.new_states = [new_state]

    def weight(self, *shape, each=None):
        """It may differ for `each` "row" or "step"."""
        key, step = len(self.arrays), self.computation
        leading = {None: (), "row": (self.rows,), "step": (self.steps,)}[each]
        self.arrays[key] = (self.random.normal(size=leading + shape) / 2).astype(self.dtype)
        make = step.drawn if each == "step" else step.fixed
        shape = (step.batch, *shape) if each == "row" else shape
        self.leaves[key] = make(shape, self.dtype, key, is_differentiable=True)
        return self.leaves[key]

    def evaluated(self):
        """Returns each output for all steps, and then the final state."""
        step, x, h, history = self.computation, self.arrays["x"], self.arrays["h"], []
        for t, frame in enumerate(x.swapaxes(0, 1)):
            leaves = {
                leaf: self.arrays[key][t] if leaf.primitive == "drawn" else self.arrays[key]
                for key, leaf in self.leaves.items()
            }
            leaves |= {step.inputs[0]: frame, step.states[0]: h}
            results = evaluate([*step.outputs, *step.new_states], leaves, len(x))
            if self.mask is not None:
                old = [*(history[-1] if history else map(np.zeros_like, results[:-1])), h]
                pairs = zip(results, old, strict=True)
                results = [np.where(self.mask[:, t], new.T, kept.T).T for new, kept in pairs]
            *outputs, h = results
            history.append(outputs)
        return [*(np.stack(each, 1) for each in zip(*history, strict=True)), h]

    def arguments(self, lowering):
        inputs = [self.arrays[leaf.source].astype(lowering.dtype) for leaf in lowering.inputs]
        return inputs, lowering.parameters(self.arrays.get), [self.arrays["h"]]

    def run(self, *arguments, **settings):
        return api.run_program(*arguments, mask=self.mask, **settings)

    def compiled(self, is_for_inference=False):
        lowering = Lowering(self.computation, is_for_inference)
        results = self.run(assembly.inference(lowering.step), *self.arguments(lowering))
        return [*results.outputs, *results.final_states]

    def check(self, is_for_inference=False):
        tolerance = 1e-11 if self.dtype == "float64" else 2e-5
        pairs = zip(self.compiled(is_for_inference), self.evaluated(), strict=True)
        for actual, expected in pairs:
            np.testing.assert_allclose(
                actual.reshape(expected.shape), expected, tolerance, tolerance
            )

    def slope(self, upstream, change):
        """Returns the compiled derivative of the results along `upstream`, for this change."""
        lowering = Lowering(self.computation)
        training = assembly.Training(lowering.step)
        inputs, parameters, states = self.arguments(lowering)
        saved = self.run(training.forward, inputs, parameters, states).saved
        backward, wanted = training.backward(training.has_gradient), training.has_gradient
        d = self.run(backward, inputs + upstream[:-1], parameters, upstream[-1:], saved=saved)
        # Parameters are linear in the weights, so a change passes through the same arrangement.
        changes = [
            *(change[leaf.source] for leaf in lowering.inputs),
            *lowering.parameters(change.get),
        ]
        changes = [x for x, is_wanted in zip(changes, wanted, strict=True) if is_wanted]
        pairs = zip(
            [*d.outputs, *d.gradients, *d.final_states], [*changes, change["h"]], strict=True
        )
        return sum(np.vdot(gradient, x) for gradient, x in pairs)

    def check_gradients(self):
        """Compares with finite differences of the evaluator, for each array by itself."""
        upstream, plain = [self.random.normal(size=y.shape) for y in self.evaluated()], self.arrays
        for key, array in plain.items():
            change = {k: np.zeros_like(x) for k, x in plain.items()}
            change[key], totals = self.random.normal(size=array.shape), []
            for distance in 1e-6, -1e-6:
                self.arrays = plain | {key: array + distance * change[key]}
                totals.append(sum(map(np.vdot, self.evaluated(), upstream)))
            self.arrays = plain
            expected = (totals[0] - totals[1]) / 2e-6
            np.testing.assert_allclose(
                self.slope(upstream, change), expected, 1e-6, 1e-6, err_msg=str(key)
            )


def times(x, matrix):
    return f.einsum("bi,io->bo", [x, matrix])


def each_step(function, **options):
    """Makes a case whose output is `function(x, weight)`, and whose state does not change."""
    return Case(lambda x, h, weight: (function(x, weight), h), **options)
