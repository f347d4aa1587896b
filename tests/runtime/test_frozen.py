"""Frozen models as an application meets them, on stored files whose outputs Keras recorded."""

import copy
import pickle
import struct
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from peak_memory import peak_megabytes
from support import DATA, ROOT, assert_close, normal, run_python
from system import AWKWARD_NAME, IS_WINDOWS, files_of_at_most

import keras_rnn
from keras_rnn.kernel import library
from keras_rnn.kernel.program import Area, Instruction, Operand, Program, Sequence, Timing
from keras_rnn.runtime import file

RECORDED = np.load(DATA / "frozen_format_1_expected.npz")
AUDIO, TEXT, SPEECH = (f"frozen_format_1{name}" for name in ("", "_text", "_speech"))


def load(name=AUDIO):
    return keras_rnn.load_frozen(DATA / f"{name}.krnn")


def recorded(name, kind):
    return [RECORDED[key] for key in sorted(RECORDED) if key.startswith(f"{name}/{kind}")]


@pytest.mark.parametrize("instruction_set", library.load().instruction_sets)
def test_format_1_gives_what_keras_gave(instruction_set, monkeypatch):
    monkeypatch.setenv("KERAS_RNN_INSTRUCTION_SET", instruction_set)
    for name in AUDIO, SPEECH:
        (x,), expected = recorded(name, "input"), recorded(name, "output")
        assert_close(load(name)(x), expected)
        assert_close(load(name).stream(len(x)).run(x), expected)
    speaker, tokens = recorded(TEXT, "input")
    outputs = load(TEXT)({"tokens": tokens, "speaker": speaker})
    assert sorted(outputs) == ["echo", "label", "mean", "peaks"]
    assert_close(outputs, recorded(TEXT, "output"), 1e-12)


def test_format_2_gives_what_keras_gave():
    known = np.load(DATA / "frozen_format_2_expected.npz")
    audio, mel, translator = (load(f"frozen_format_2{x}") for x in ("", "_mel", "_translator"))
    assert_close(audio(known["samples"]), known["audio"])
    assert audio.stream().delay == 8
    assert_close(audio.stream(2).run(known["samples"])[:, 8:], known["audio"][:, :-8])
    assert_close(mel(known["samples"]), known["mel"])
    assert_close(translator([known["source"], known["target"]]), known["translator"])
    tokens = keras_rnn.generate(translator, [known["source"], [[1], [1]]], 5, temperature=0)
    np.testing.assert_array_equal(tokens, known["tokens"])


@pytest.mark.integration
def test_many_streams_cost_little_more_than_their_states():
    program = """
        import sys
        sys.path.insert(0, sys.argv[2])
        import numpy as np, keras_rnn
        from peak_memory import peak_megabytes

        frozen, before = keras_rnn.load_frozen(sys.argv[1]), peak_megabytes()
        streams = [frozen.stream() for _ in range(10_000)]
        assert len({stream.run(np.ones((1, 200, 3))).tobytes() for stream in streams}) == 1
        keras_rnn.generate(keras_rnn.load_frozen(sys.argv[3]), [[[2]], [[1]]], 3, beams=2)
        assert "keras" not in sys.modules
        print(peak_megabytes() - before)
    """
    files = DATA / f"{AUDIO}.krnn", ROOT / "benchmarks", DATA / "frozen_format_2_translator.krnn"
    assert float(run_python(program, *files)) < 40


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype("float64"),
        lambda x: x.astype(">f4"),
        lambda x: x.astype("longdouble"),
        lambda x: np.frombuffer(b" " + x.tobytes(), "float32", offset=1).reshape(x.shape),
        np.asfortranarray,
        np.ma.array,
        np.ndarray.tolist,
        list,
        lambda x: [x],
        lambda x: {"frame": x},
    ],
)
@pytest.mark.parametrize("rows", [1, 3])
def test_arrays_as_they_come(convert, rows):
    (x,), (expected,) = ([a[:rows] for a in recorded(AUDIO, k)] for k in ("input", "output"))
    frozen = load()
    assert_close(frozen(convert(x)), expected)
    stream = frozen.stream(rows)
    assert_close(stream(convert(x[:, 0])), expected[:, 0])
    assert_close(stream.run(convert(x[:, 1:])), expected[:, 1:])


def test_an_empty_batch():
    assert load()(np.zeros((0, 5, 3))).shape == (0, 5, 2)


def test_states_are_read_assigned_reset_and_copied():
    (x,), (expected,) = recorded(AUDIO, "input"), recorded(AUDIO, "output")
    first, second = load().stream(3), load().stream(3)
    assert [s.shape for s in first.states] == [(3, 4, 3), (3, 8), (3, 7), (3, 7), (3, 5)]
    first.run(x[:, :5])
    second.run(x[:, :3])  # which turns its ring of past frames to another place
    second.states = first.states
    for stream in second, copy.copy(first), pickle.loads(pickle.dumps(first)), first:
        assert_close(stream.run(x[:, 5:]), expected[:, 5:])
    first.reset()
    assert_close(first.run(x), expected)


def test_a_wrong_call_names_the_cause_and_leaves_the_stream_as_it_was():
    stream, x = load().stream(), normal(1, 4, 3)
    stream.run(x)
    states = stream.states
    for call, error, message in [
        (lambda: stream(x[0, 0]), ValueError, r"'frame' must have shape \(1, 3\).*x\[None\]"),
        (lambda: stream(x), ValueError, r"stream\.run"),
        (lambda: stream(x[0]), ValueError, r"\(1, 3\). Received: \(4, 3\).*batch_size=4"),
        (lambda: load()(x[:, 0]), ValueError, r"frozen\.stream\(\)"),
        (lambda: stream.run(x[..., :2]), ValueError, r"\(1, steps, 3\)"),
        (lambda: stream.run(x[:, :0]), ValueError, "positive"),
        (lambda: stream(x[:, 0] * 1j), TypeError, "real numbers"),
        (lambda: stream(None), TypeError, "real numbers"),
        (lambda: stream({"x": x}), ValueError, "nested as 'frame'"),
        (lambda: stream(x, x), TypeError, "one argument"),
        (lambda: setattr(stream, "states", states[1:]), ValueError, r"shapes \[\(1, 4, 3\)"),
        (
            lambda: setattr(stream, "states", [0 * s for s in states[:4]] + [x]),
            ValueError,
            "state_4",
        ),
        (lambda: load().stream(0), ValueError, "at least 1"),
        (lambda: load().stream(2**60), MemoryError, "fewer rows"),
        (lambda: load()(x[:, :0]), ValueError, "at least one step"),
        (lambda: load(SPEECH)(normal(1, 1, 8, 2)), ValueError, "'conv2d.*too few steps"),
        (lambda: load(SPEECH)(normal(1, 8, 8, 2)), ValueError, "sequences of 6 and of 4 steps"),
        (lambda: load(TEXT).stream(), ValueError, "Cannot stream 'both_ways'"),
        (lambda: load(TEXT)(x), ValueError, "nested as .*'speaker'"),
        (lambda: load(TEXT)([x[0, :2, :2], np.ones((3, 4))]), ValueError, r"\(2, steps\)"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert_close(stream.states, states, 0)


@pytest.mark.parametrize("token", [9, -1, 2**32, 1.5, np.nan])
def test_a_token_out_of_range(token):
    with pytest.raises(ValueError, match="'tokens' must hold tokens from 0 to 8"):
        load(TEXT)({"tokens": np.array([[1, token]]), "speaker": np.zeros((1, 2))})


def test_streams_on_several_threads_are_independent():
    frozen, sequences = load(), [normal(1, 3000, 3, seed=seed) for seed in range(4)]

    def run(x):
        stream = frozen.stream()
        frames = np.stack([stream(frame) for frame in x.swapaxes(0, 1)[:1000]], 1)
        return np.concatenate([frames, stream.run(x[:, 1000:])], 1), frozen(x)

    with ThreadPoolExecutor(4) as threads:
        assert_close(list(threads.map(run, sequences)), [run(x) for x in sequences], 0)


def test_a_long_call_lets_other_threads_run_but_not_into_its_stream():
    stream, x, done = load().stream(), normal(1, 200_000, 3), threading.Event()

    def work():
        for _ in range(100):
            if not done.is_set():
                stream.run(x)

    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(work)
        with pytest.raises(RuntimeError, match="Another thread"):  # noqa: PT012
            while not working.done():
                stream.reset()
        done.set()
        working.result()


def test_saving_overwrites_only_when_asked_and_loses_nothing(tmp_path):
    path, content = tmp_path / f"{AWKWARD_NAME}.krnn", (DATA / f"{AUDIO}.krnn").read_bytes()
    load().save(path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        load(TEXT).save(path)
    if not IS_WINDOWS:  # which has no such limit
        with files_of_at_most(100), pytest.raises(OSError, match=AWKWARD_NAME):
            load(TEXT).save(path, overwrite=True)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [content]
    assert (
        repr(keras_rnn.load_frozen(str(path)))
        == "<Frozen frame (None, None, 3) -> gain (None, None, 2)>"
    )


def with_new_checksum(content):
    return content[:12] + struct.pack("<I", zlib.crc32(content[24:])) + content[16:]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content: b"", "no frozen model"),
        (lambda content: b"PK\x03\x04" + content, "no frozen model"),
        (lambda content: content[:-1000], "damaged: it has 17532 bytes of 18532.*Copy it again"),
        (lambda content: content[:99] + b"?" + content[100:], "checksum"),
        (lambda content: content.replace(b"\r\n", b"\n"), "as text"),
        (lambda content: content[:8] + b"\x03" + content[9:], "version 3.*Upgrade"),
        (
            lambda content: with_new_checksum(
                content.replace(b'"nestings": [0', b'"nestings": [7')
            ),
            "damaged",
        ),
        (lambda content: with_new_checksum(content.replace(b"gain", b"g\xffin")), "damaged"),
    ],
)
def test_a_damaged_file(spoil, cause, tmp_path):
    (tmp_path / "model.krnn").write_bytes(spoil((DATA / f"{AUDIO}.krnn").read_bytes()))
    with pytest.raises(ValueError, match=rf"model\.krnn.*{cause}"):
        keras_rnn.load_frozen(tmp_path / "model.krnn")


def test_what_is_no_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        keras_rnn.load_frozen(tmp_path / "missing")
    with pytest.raises(PermissionError if IS_WINDOWS else IsADirectoryError):  # as `open` does
        keras_rnn.load_frozen(tmp_path)


@pytest.mark.parametrize("greed", ["steps", "history", "lines"])
def test_a_small_file_cannot_ask_for_much_memory(greed, tmp_path):
    line, most = Operand(Area.CHUNK), 2**24
    code = [
        Instruction("load", 16, (0,), line, ()),
        Instruction("store", 16, (0,), Operand(), (line,)),
    ]
    lines = dict.fromkeys(Area, 0) | {Area.CHUNK: 16, Area.SHARED: most * (greed == "lines")}
    ends = [[Sequence(timing, 16)] for timing in (Timing.INPUT, Timing.OUTPUT)]
    program = Program(False, 0, 0, lines, [], [], *ends, [], [code, [], []])
    port = file.Port("x", 0, True, [16])

    def pipeline(history):
        clock = file.Clock(0, 16, multiplier=most if greed == "steps" else 1)
        window = file.Window(0, 16, fit=file.Fit.ZERO_PADDED, history=history)
        stage = file.Stage("greedy", program, [], clock, file.LoopFlags(), [window], [False])
        return file.Pipeline(1, [port], [stage], [port._replace(place=1)], [])

    content = file.encode("float32", {}, pipeline(0), pipeline(most * (greed == "history")))
    (tmp_path / "greedy.krnn").write_bytes(content)
    before = peak_megabytes()
    with pytest.raises(ValueError, match="more memory"):
        keras_rnn.load_frozen(tmp_path / "greedy.krnn")
    assert peak_megabytes() - before < 10


def test_it_is_not_saved_under_the_suffix_of_another_format(tmp_path):
    with pytest.raises(ValueError, match=r"not as \.onnx.*keras_rnn\.export"):
        load().save(tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", [AUDIO, TEXT])
def test_metadata_is_saved_and_pickled(name, tmp_path):
    frozen = load(name)
    frozen.metadata |= {"rate": 48000, "labels": ["añ語", "\0"]}
    frozen.save(tmp_path / "model.krnn")
    x = recorded(name, "input")
    for other in keras_rnn.load_frozen(tmp_path / "model.krnn"), pickle.loads(pickle.dumps(frozen)):
        assert other.metadata == load(name).metadata | {"rate": 48000, "labels": ["añ語", "\0"]}
        assert_close(other(x), frozen(x), 0)


@pytest.mark.parametrize(("key", "value"), [("mean", np.ones(2)), ("size", (1, 2)), (1, "one")])
def test_metadata_that_would_come_back_changed_is_refused(key, value, tmp_path):
    frozen = load()
    frozen.metadata[key] = value
    with pytest.raises(TypeError, match=rf"metadata\[{key!r}\]"):
        frozen.save(tmp_path / "model.krnn")
    assert list(tmp_path.iterdir()) == []


DAEMONS = """
import pickle, sys, threading, time
import numpy as np

frozen, stream = pickle.load(sys.stdin.buffer)
print(frozen.metadata["rate"], stream.states[1].any())
x = np.ones((1, 2000, 3), "float32")

def serve(call, given):
    while True:
        call(given)

for work in (frozen, x), (stream.run, x), (frozen.stream().run, x[:, ::2]):
    threading.Thread(target=serve, args=work, daemon=True).start()
time.sleep(0.05)
"""


def test_a_new_process_takes_pickles_and_ends_while_daemon_threads_run_them():
    frozen = load()
    frozen.metadata["rate"] = 8000
    stream = frozen.stream()
    stream.run(normal(1, 4, 3))
    for _ in range(3):
        command, given = [sys.executable, "-c", DAEMONS], pickle.dumps((frozen, stream))
        result = subprocess.run(command, input=given, capture_output=True, timeout=60)
        assert (result.returncode, result.stdout.split()) == (0, [b"8000", b"True"]), result.stderr
