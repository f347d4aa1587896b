"""Writes the layers that turn samples into spectra, and back, as windows and single steps.

A stream can then keep the framing and the overlap-add, and each frame is transformed once.
"""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_rnn.backends.recurrence import Tensor
from keras_rnn.deploy.plan.helpers import EachStep, Peak, Slides
from keras_rnn.deploy.plan.per_step import kind_of
from keras_rnn.deploy.plan.sliding import Sliding, framing
from keras_rnn.layers.graph import Call, ModelValue

_LARGEST_DECIBELS = 10 * math.log10(np.finfo("float32").max)
_NO_WEIGHT = 1e-6  # A window is taken to be zero below this.


def written_out(call: Call) -> list[Call] | None:
    """Returns the calls that do the same, or None if the call is not of this kind."""
    rank, write = _WRITERS.get(kind_of(call.operation), (None, None))
    if write is None or len(call.first.shape) != rank:
        return None
    chain = _Chain(call)
    write(chain, call.operation)
    return chain.calls or None


class _Chain:
    """Collects calls that follow each other. The last has the outputs of the `call`."""

    def __init__(self, call: Call) -> None:
        self.call, self.calls, self.values = call, list[Call](), call.inputs
        self.dtype = call.first.dtype

    def each_step(self, function: Callable[..., Any], frame: tuple[int, ...] | None = None) -> None:
        self.add(EachStep(self.call.operation, function), self.values[0].shape[1], frame)

    def slide(self, sliding: Sliding, frame: tuple[int, ...] | None = None) -> None:
        length = self.values[0].shape[1]
        self.add(Slides(self.call.operation, sliding), length and sliding.length(length), frame)

    def add(self, helper: Any, length: int | None, frame: tuple[int, ...] | None) -> None:
        """Without a `frame`, it is the last."""
        is_last, shape = frame is None, (self.call.first.shape[0], length, *(frame or ()))
        outputs = self.call.outputs if is_last else [ModelValue(shape, self.dtype)]
        self.calls.append(helper.on(self.values, outputs))
        self.values = outputs


def _sequences(chain: _Chain, operation: Any) -> None:
    chain.slide(framing(operation.sequence_length, operation.sequence_stride))


def _window(operation: Any, dtype: str) -> np.ndarray:
    """Returns the window at the length of the transform. Each backend makes it in its own way."""
    size, ones = operation.fft_length, ops.ones((1, operation.fft_length), dtype)
    spectrum = ops.stft(ones, operation.sequence_length, size, size, operation.window, center=False)
    real, imaginary = (ops.convert_to_numpy(part)[0, 0].astype("float64") for part in spectrum)
    window = np.fft.irfft(real + 1j * imaginary, size)
    return np.where(abs(window) < _NO_WEIGHT * abs(window).max(), 0, window).astype(dtype)


def _framed(chain: _Chain, operation: Any, is_centred: bool) -> np.ndarray:
    """Adds the framing of a short-time Fourier transform, and returns its window."""
    size, window = operation.fft_length, _window(operation, chain.dtype)
    margin = size // 2 * is_centred
    # In the mirror, the first frame's first tap shows the sample after its last, if that counts.
    taps = size + int(2 * margin == size and window[0] != 0) if margin else 0
    chain.slide(framing(size, operation.sequence_stride, margin, margin, taps), (size,))
    return window


def _transform(chain: _Chain, operation: Any) -> None:
    window = _framed(chain, operation, operation.center)
    chain.each_step(lambda frames: ops.rfft(ops.multiply(frames, window)))


def _mel(chain: _Chain, layer: Any) -> None:
    chain.dtype = layer.compute_dtype
    window, bands = _framed(chain, layer, is_centred=True), (layer.num_mel_bins,)
    bounds = layer.sampling_rate, layer.min_freq, layer.max_freq
    filters = layer.linear_to_mel_weight_matrix(*bands, layer.fft_length // 2 + 1, *bounds)
    filters = ops.convert_to_numpy(filters).astype(chain.dtype)
    reference = 10 * math.log10(max(abs(layer.ref_power), layer.min_power))

    def step(frames: Tensor) -> Tensor:
        real, imaginary = ops.rfft(ops.multiply(ops.cast(frames, chain.dtype), window))
        power = real * real + imaginary * imaginary
        power = power if layer.mag_exp == 2 else ops.power(ops.sqrt(power), layer.mag_exp)
        y = ops.matmul(power, filters)
        if not layer.power_to_db:
            return y
        return ops.log(ops.maximum(y, layer.min_power)) * (10 / math.log(10)) - reference

    chain.each_step(step, bands)
    widest = _LARGEST_DECIBELS - 10 * math.log10(layer.min_power or math.ulp(0))
    if layer.power_to_db and layer.top_db < widest:
        decibels = chain.values
        chain.add(Peak(layer), 1, (1,))
        chain.values = decibels + chain.values
        chain.each_step(lambda y, peak: ops.maximum(y, peak - layer.top_db), bands)
    transposition = layers.Permute((2, 1), name=layer.name, dtype=layer.dtype_policy)
    chain.calls.append(Call(transposition, ((chain.values[0],), {}), chain.call.outputs))


def _inverse(chain: _Chain, operation: Any) -> None:
    size, hop, count = operation.fft_length, operation.sequence_stride, chain.values[0].shape[1]
    first = last = size // 2 * bool(operation.center)
    if operation.length is not None:
        last = (count - 1) * hop + size - first - operation.length if count else -1
        if last < 0:  # The end then depends on the length, or on the backend.
            return
    taps = -(-size // hop)
    weights, envelope = _synthesis_windows(operation, chain.dtype)

    def step(real: Tensor, imaginary: Tensor) -> Tensor:
        frames = ops.multiply(ops.irfft((real, imaginary), fft_length=size), weights)
        parts = (
            [frames] if envelope is None else [frames, ops.add(ops.zeros_like(frames), envelope)]
        )
        return ops.pad(ops.stack(parts, axis=-1), [(0, 0), (0, 0), (0, taps * hop - size), (0, 0)])

    def overlap_add(frames: Tensor) -> Tensor:
        """Each hop is the first part of its own frame, the second of the one before, and so on."""
        parts = [frames[:, taps - 1 - k : -k or None, k * hop : (k + 1) * hop] for k in range(taps)]
        total = sum(parts[1:], parts[0])
        y = total[..., 0]
        if envelope is not None:
            y = y / ops.where(total[..., 1] > 1e-10, total[..., 1], 1)
        return ops.reshape(
            y, (ops.shape(y)[0], -1) if y.shape[1] is None else (-1, y.shape[1] * hop)
        )

    chain.each_step(step, (taps * hop, 1 if envelope is None else 2))
    crop = first, last + taps * hop - size
    chain.slide(Sliding(overlap_add, taps, gives=hop, before=taps - 1, after=taps - 1, crop=crop))


def _synthesis_windows(operation: Any, dtype: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the weights of each frame, and any whose overlapping sum then divides the result.

    Some backends divide so, and others as if the frames went on at both ends.
    """
    size, hop, backend = operation.fft_length, operation.sequence_stride, keras.backend.backend()
    has_window, is_full = operation.window is not None, operation.sequence_length == size
    if backend == "jax" or (backend == "torch" and has_window and is_full and operation.center):
        window = _window(operation, dtype)
        return window if has_window else window * (size / hop), window**2
    # PyTorch's needs several frames, so silent ones follow the first.
    spectrum = ops.rfft(ops.pad(ops.ones((1, 1, size), dtype), [(0, 0), (0, size // hop), (0, 0)]))
    arguments = operation.sequence_length, hop, size, None, operation.window, False
    return ops.convert_to_numpy(ops.istft(spectrum, *arguments))[0, :size], None


# Each has the rank of an input whose axis 1 is time.
_WRITERS: dict[Any, tuple[int, Callable[[_Chain, Any], None]]] = {
    "ExtractSequences": (2, _sequences),
    "STFT": (2, _transform),
    "ISTFT": (3, _inverse),
    layers.MelSpectrogram: (2, _mel),
}
