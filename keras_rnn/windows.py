"""Cuts a time series into windows, a whole batch at a time."""

from typing import Any

import keras
import numpy as np

from keras_rnn.quiet import hide_false_deprecations

hide_false_deprecations()


def timeseries_dataset_from_array(
    data: Any,
    targets: Any,
    sequence_length: int,
    sequence_stride: int = 1,
    sampling_rate: int = 1,
    batch_size: int | None = 128,
    shuffle: bool = False,
    seed: int | None = None,
    start_index: int | None = None,
    end_index: int | None = None,
    format: str = "tf",
) -> Any:
    """Returns the batches of `keras.utils.timeseries_dataset_from_array`, many times as fast.

    Keras cuts out each window by itself, where this gathers a whole batch in one operation. The
    windows, their targets and their shuffled order in each epoch are the same.

    Args:
        data: The time series, with time as its first axis.
        targets: `targets[i]` is the target of the window that starts at `data[i]`. With `None`,
            the dataset yields only windows.
        sequence_length: The time steps in a window.
        sequence_stride: The distance between the starts of two windows.
        sampling_rate: The distance between two time steps of a window.
        batch_size: The windows in a batch. With `None`, they are not batched.
        shuffle: Whether to shuffle the windows.
        seed: A seed for shuffling.
        start_index: No window uses the data before this index.
        end_index: No window uses the data from this index on.
        format: `"tf"`, or `"grain"` for Keras's own Grain dataset.

    Returns:
        A `tf.data.Dataset` of `(windows, targets)`, or of windows alone.

    Raises:
        ValueError: If an index, the stride or the rate does not fit the length of the data.

    Example:
        ```python
        import numpy as np

        import keras_rnn

        series = np.sin(np.arange(1000) / 10)[:, None]
        dataset = keras_rnn.timeseries_dataset_from_array(series, series[24:], sequence_length=24)
        windows, next_values = next(iter(dataset))
        assert windows.shape == (128, 24, 1) and next_values.shape == (128, 1)
        ```
    """
    arguments = {name: value for name, value in locals().items() if name != "format"}
    stock = keras.utils.timeseries_dataset_from_array
    start, end = start_index or 0, len(data) if end_index is None else end_index
    span = (sequence_length - 1) * sampling_rate
    count = min(end - start - span, end if targets is None else len(targets))
    is_plain = 0 <= start < end <= len(data) - bool(end_index) and count > 0 and span >= 0
    is_plain &= all(0 < distance < len(data) for distance in (sequence_stride, sampling_rate))
    if not is_plain or format != "tf":  # Keras then raises its errors, or makes an empty dataset.
        return stock(**arguments, **({} if format == "tf" else {"format": format}))
    import tensorflow as tf

    starts = np.arange(0, count, sequence_stride, dtype=np.int64)
    if shuffle:
        seed = np.random.randint(10**6) if seed is None else seed
        np.random.RandomState(seed).shuffle(starts)
    dataset = tf.data.Dataset.from_tensor_slices(starts)
    if shuffle:  # The order depends only on the seed and the size of the buffer, which is Keras's.
        dataset = dataset.shuffle(1024 if batch_size is None else 8 * batch_size, seed=seed)
    if batch_size is not None:
        dataset = dataset.batch(batch_size)
    in_window = np.arange(0, span + 1, sampling_rate, dtype=np.int64)
    arrays = [each[start_index:end_index] for each in (data, targets) if each is not None]

    def gather(firsts: Any, arrays: Any) -> Any:
        # Keras does not declare the length, and so a model whose Input has another takes them.
        offsets = tf.compat.v1.placeholder_with_default(in_window, [None])
        windows = tf.gather(arrays[0], firsts[..., None] + offsets)
        return windows if targets is None else (windows, tf.gather(arrays[1], firsts))

    whole = tf.data.Dataset.from_tensors(tuple(arrays)).repeat()
    return tf.data.Dataset.zip((dataset, whole)).map(gather).prefetch(2)
