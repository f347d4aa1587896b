"""Each word keeps its number, and a config never leads to a file of this machine."""

import json
import locale

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import IS_OLD_KERAS
from system import IS_WINDOWS
from upgrade.archives import members_of, replace_members

import keras_rnn

pytestmark = pytest.mark.integration
# On Windows, Keras can write only the letters of a code page.
NEXT_LINE, SEPARATOR = "\x1d\x1e" if IS_WINDOWS else "\x85\u2028"
BREAKS = [f"a{NEXT_LINE}b", f"c{SEPARATOR}", "\x0c", "d\r", "\n", "\x1c", "e f", "z"]
WORDS = tf.constant([[*BREAKS, "unknown"]])


def looking_up(module, words, **arguments):
    (layer := module.layers.StringLookup(**arguments)).adapt(words)
    return module.Sequential([module.Input((None,), dtype="string"), layer])


@pytest.mark.parametrize("suffix", [".keras", ".tf"])
def test_words_with_line_breaks(old, saved, assert_loads, tmp_path, suffix):
    original = looking_up(old, BREAKS)
    assert_loads(saved(original, suffix), WORDS, original(WORDS))
    assert np.array_equal(keras.models.load_model(tmp_path / "new.keras")(WORDS), original(WORDS))


@pytest.mark.parametrize("mode", ["int"] if IS_OLD_KERAS else ["int", "tf_idf"])  # or Keras fails
def test_words_with_line_breaks_in_a_file_of_keras_3(saved, assert_loads, mode):
    layer = keras.layers.TextVectorization(standardize=None, split="character", output_mode=mode)
    layer.adapt(texts := tf.constant([f"aab{NEXT_LINE}\n", "\x0cc\rc"]))
    original = keras.Sequential([keras.Input((), dtype="string"), layer])
    assert_loads(saved(original, ".keras"), texts, original(texts))


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("encoding", sorted({"utf-8", locale.getpreferredencoding(False).lower()}))
def test_words_from_this_system_or_another(old, saved, assert_loads, tmp_path, version, encoding):
    """Keras writes and reads them in the locale's encoding, which on Windows is not UTF-8."""
    word = "é語🙂".encode(encoding, "ignore").decode(encoding)
    path = saved(looking_up(old if version == 2 else keras, ["Q"]), ".keras")
    (name,) = (name for name in members_of(path) if name.endswith("vocabulary.txt"))
    replace_members(path, {name: f"[UNK]\n{word}".encode(encoding)})
    assert_loads(path, words := tf.constant([[word, "Q"]]), [np.array([[1, 0]])])
    assert np.array_equal(keras.models.load_model(tmp_path / "new.keras")(words), [[1, 0]])


@pytest.mark.parametrize(
    ("word", "suffix", "reason"),
    [
        ("a\nb", ".keras", "line breaks inside"),
        ("a\0", ".tf", "zero byte"),
        (b"\xe9", ".tf", "UTF"),
    ],
)
def test_words_that_cannot_be_kept_are_refused(old, saved, word, suffix, reason):
    path = saved(looking_up(old, tf.constant([word, "c"])), suffix)
    with pytest.raises(ValueError, match=f"vocabulary of layer.*{reason}.*assign_model"):
        keras_rnn.load_model(path)


def test_counts_are_floats_and_a_function_is_asked_for(old, saved, assert_loads):
    def shout(text):
        return tf.strings.upper(text)

    layer = old.layers.TextVectorization(standardize=shout, output_mode="count")
    layer.adapt(texts := tf.constant(["a b a", "A c"]))
    inputs = old.Input((), dtype="string")
    original = old.Model(inputs, tf.reduce_mean(layer(inputs) * 0.5, axis=1))
    with pytest.raises(ValueError, match=r"'shout' \(its standardize function"):
        keras_rnn.load_model(path := saved(original, ".keras"))
    assert_loads(path, texts, original(texts), {"shout": shout})


ENCODINGS = {
    "text": lambda path: path,
    "scalar": lambda path: {"type": "str_", "value": path},
    "twice": lambda path: {"type": "ndarray", "value": {"type": "str_", "value": path}},
    "numpy": lambda path: {"class_name": "__numpy__", "config": {"value": path, "dtype": "str"}},
    "bytes": lambda path: {"class_name": "__bytes__", "config": {"value": path}},
}


def test_a_path_is_never_read(old, saved, tmp_path):
    class Own(keras.layers.StringLookup):
        pass

    (private := tmp_path / "private.txt").write_text("secret\nsecret\n")  # a repeat would fail
    original = looking_up(old, ["a", "b", "b"])
    config = json.loads(members_of(path := saved(original, ".keras"))["config.json"])
    for encode in ENCODINGS.values():
        config["config"]["layers"][1]["config"]["vocabulary"] = encode(str(private))
        replace_members(path, {"config.json": json.dumps(config)})
        for custom_objects in (None, {"StringLookup": Own}):
            model = keras_rnn.load_model(path, custom_objects=custom_objects)
            assert model.layers[0].get_vocabulary() == ["[UNK]", "b", "a"]


def test_an_argument_cannot_be_an_object(old, saved):
    path = saved(old.Sequential([old.Input((2, 3)), old.layers.Masking()]), ".keras")
    config = json.loads(members_of(path)["config.json"])
    lookup = keras.saving.serialize_keras_object(keras.layers.StringLookup())
    config["config"]["layers"][1]["config"]["mask_value"] = lookup
    replace_members(path, {"config.json": json.dumps(config)})
    with pytest.raises(ValueError, match="mask_value is an object"):
        keras_rnn.load_model(path)
