import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import assert_close, logged_scalars

from keras_rnn.text.batches import SingleItems
from keras_rnn.text.fitting import Fitting
from keras_rnn.text.run import Run
from keras_rnn.text.trained import read_weights


@pytest.mark.release
def test_the_classic_recipe_matches_one_written_in_pytorch(tmp_path):
    (tmp_path / "list").write_text("Anna \nbob\nCaaaaaaaaaaaab\n")
    flags = ["--out", tmp_path / "run", "--preset=classic", "--steps=40"]
    printed = subprocess.check_output(
        [sys.executable, "-m", "keras_rnn", "train", tmp_path / "list", *flags],
        env=os.environ | {"TF_NUM_INTEROP_THREADS": "1"},  # where an op that waits would hang
        text=True,
        timeout=180,
    )
    run = Run.open(tmp_path / "run")
    assert run.alphabet.by_symbol == "\nabcno"

    start = Fitting(run).model.network.get_weights()[1:]
    assert [array.shape for array in start] == [(6, 50), (50, 50), (50,), (50, 6), (6,)]
    for array in start:
        assert array.dtype == np.float64
        assert (
            (0 <= array.min() < 0.009 < array.max() < 0.01) if array.ndim == 2 else not array.any()
        )

    parameters = [torch.tensor(array, requires_grad=True) for array in start]
    kernel, recurrent_kernel, bias, output_kernel, output_bias = parameters
    moments = [[torch.zeros_like(p), torch.zeros_like(p)] for p in parameters]
    symbols = run.alphabet.encode(run.corpora()[0].chunks())
    items = [y[0] for _, y, _ in itertools.islice(SingleItems(symbols, 0).epoch(0, 0), 3)]
    assert sorted(map(run.alphabet.decode, items)) == ["anna\n", "bob\n", "caaaaaaaaaaaab\n"]
    h, losses, characters, largest = torch.zeros(50, dtype=torch.float64), [], 0, 0
    for step, item in zip(range(1, 41), itertools.cycle(items), strict=False):
        x, h, loss = torch.zeros(6, dtype=torch.float64), h.detach(), 0
        for target in item:
            h = torch.tanh(x @ kernel + h @ recurrent_kernel + bias)
            loss = loss - (h @ output_kernel + output_bias).log_softmax(0)[target]
            x = torch.eye(6, dtype=torch.float64)[target]
        gradients = torch.autograd.grad(loss, parameters)
        for parameter, gradient, (m, v) in zip(parameters, gradients, moments, strict=True):
            largest = max(largest, gradient.abs().max())
            m.lerp_(gradient.clamp(-5, 5), 0.1)  # Adam, with epsilon where Keras has it
            v.lerp_(gradient.clamp(-5, 5) ** 2, 0.001)
            rate = 1e-3 * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
            parameter.data -= rate * m / (v.sqrt() + 1e-7)
        losses.append(loss.item())
        characters += len(item)

    assert largest > 5
    actual = read_weights(run)[1:]
    assert_close(actual, [parameter.detach() for parameter in parameters], 1e-5)
    assert_close(list(logged_scalars(run.folder)["loss"].values()), losses, 1e-5)
    report = printed.split("Step 40: ")[1].split("Reached")[0].splitlines()
    assert report[0].endswith(f"per item, {sum(losses) / characters:.3f} per character")
    assert len(report) == 8
