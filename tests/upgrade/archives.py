"""Reads and rewrites the files that these tests load."""

import io
import json
import zipfile

import h5py
import numpy as np

WEIGHTS = "model.weights.h5"


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def replace_members(path, members, compression=zipfile.ZIP_STORED):
    """Adds them to a `.keras` file, in the place of any of the same names."""
    members = members_of(path) | members
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return path


def set_release(path, release):
    """Has a `.keras` or HDF5 file name that release of Keras as the one that saved it."""
    if path.suffix == ".keras":
        replace_members(path, {"metadata.json": json.dumps({"keras_version": release})})
    else:
        with h5py.File(path, "r+") as file:
            file.attrs["keras_version"] = file["model_weights"].attrs["keras_version"] = release


def edit_weights(path, edit):
    """Calls `edit` with the HDF5 file, which may be inside an archive."""
    if path.suffix == ".h5":
        with h5py.File(path, "r+") as file:
            edit(file)
    else:
        with h5py.File(content := io.BytesIO(members_of(path)[WEIGHTS]), "r+") as file:
            edit(file)
        replace_members(path, {WEIGHTS: content.getvalue()})


def inputs_and_outputs(path):
    """Returns both lists from the `.npz` beside a model, as old_models.py writes it."""
    with np.load(path.with_suffix(".npz")) as arrays:
        return [[arrays[key] for key in arrays if key[0] == letter] for letter in "ay"]
