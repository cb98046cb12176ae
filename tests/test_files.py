"""Saved quantizers and exports."""

import io
import json
import os
import pickle
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pandas
import pytest
import scipy.io
from conftest import EE, SMALL, gains, reloaded

import doqjax as doq
from doqjax.encoders import Nearest

PRODUCT = doq.Problem(
    lambda x, g: -abs(x["=beam"][0] - g[0]) - x["power"] * g[1],
    {"=beam": doq.spaces.Sphere(2, complex), "power": doq.spaces.Box(0, 1)},
)
PARTS = {"=beam": np.array([[1j, 0], [0.6, 0.8]]), "power": np.array([0.25, 1])}


def test_a_built_in_problem_comes_back_whole(book, tmp_path):
    loaded, states = reloaded(book, tmp_path), gains(SMALL)
    np.testing.assert_array_equal(loaded.encode(states), book.encode(states))
    np.testing.assert_array_equal(loaded.info.history, book.info.history)
    assert doq.evaluate(loaded, states).relative_loss == doq.evaluate(book, states).relative_loss
    capped = doq.problems.load_scheduling(2, energy=1, norm=np.inf, upper=[1, 0.5]).restrict([[1, 0], [0.5, 0.5]])
    problem = reloaded(doq.Quantizer(capped, [[1, 0]]), tmp_path).problem
    assert repr(problem) == repr(capped) and len(problem.space) == 2 and problem.params["upper"][1] == 0.5


def test_an_own_problem_decodes_without_its_utility(tmp_path):
    quantizer, states = doq.Quantizer(PRODUCT, PARTS), gains(50)
    bare = reloaded(reloaded(quantizer, tmp_path), tmp_path)
    assert bare.decode(0)["=beam"][0] == 1j and bare.decode(0)["power"] == 0.25
    with pytest.raises(ValueError, match=r"load\(path, problem="):
        bare.encode(states)
    np.testing.assert_array_equal(reloaded(bare, tmp_path, problem=PRODUCT).encode(states), quantizer.encode(states))
    with pytest.raises(ValueError, match="expected decisions of shape"):
        reloaded(quantizer, tmp_path, problem=EE)


def test_version_1_as_documented_still_opens(tmp_path):
    header = {
        "format": "doqjax",
        "version": 1,
        "decisions": "decisions",
        "inputs": "inputs",
        "observes": False,
        "problem": {
            "name": "sum_rate",
            "arguments": {"bands": 2},
            "params": {"dict": {"noise": "params.noise", "max_power": "params.max_power"}},
            "members": None,
        },
        "encoder": {"kind": "best", "arrays": {"dict": {}}},
        "info": None,
    }
    arrays = {"decisions": 5 * np.eye(2), "inputs": np.zeros((0, 2)), "params.noise": 1.0, "params.max_power": 5.0}
    np.savez(tmp_path / "old.npz", header=json.dumps(header), **arrays)
    assert doq.load(tmp_path / "old.npz").encode([[1, 2], [2, 1]]).tolist() == [1, 0]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_damaged_newer_and_pickled_files_are_refused(book, tmp_path):
    path, sprung = tmp_path / "book.npz", tmp_path / "sprung"
    doq.save(book, path)
    whole = path.read_bytes()
    arrays = dict(np.load(io.BytesIO(whole)))
    for content in (b"", whole[:100], whole[:-10], pickle.dumps(Trap(sprung))):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a whole doqjax quantizer"):
            doq.load(path)
    np.savez(path, **arrays | {"decisions": np.array([Trap(sprung)])})
    for read in (doq.load, lambda path: doq.read_states(path, variable="decisions")):
        with pytest.raises(ValueError, match="pickle|no variable"):
            read(path)
    assert not sprung.exists()
    np.savez(path, header=json.dumps({"format": "doqjax", "version": 3}))
    with pytest.raises(ValueError, match="version 3, newer than 2"):
        doq.load(path)


def test_a_crash_while_saving_leaves_the_old_file(book, tmp_path, monkeypatch):
    def crash(file, **arrays):
        file.write(b"half")
        raise OSError("disk full")

    doq.save(book, tmp_path / "book.npz")
    monkeypatch.setattr(np, "savez", crash)
    with pytest.raises(OSError, match="disk full"):
        doq.save(doq.Quantizer(EE, [[1, 1]]), tmp_path / "book.npz")
    assert len(doq.load(tmp_path / "book.npz")) == 16 and os.listdir(tmp_path) == ["book.npz"]


def test_a_nearest_centroid_encoder_needs_no_problem(tmp_path):
    quantizer = doq.Quantizer(None, [5.0, 7.0], encoder=Nearest(jnp.array([[0.0, 0], [1, 1]])))
    assert reloaded(quantizer, tmp_path)([[0.9, 0.8], [0.1, 0]]).tolist() == [7, 5]


def test_codebooks_export(book, tmp_path):
    for suffix in ("mat", "csv", "npy"):
        doq.export(book, tmp_path / f"book.{suffix}")
        np.testing.assert_allclose(doq.read_states(tmp_path / f"book.{suffix}"), book.decisions, rtol=1e-7)
    assert scipy.io.loadmat(tmp_path / "book.mat")["decisions"].shape == (16, 2)

    quantizer = doq.Quantizer(PRODUCT, PARTS)
    doq.export(quantizer, tmp_path / "parts.csv")
    table = pandas.read_csv(tmp_path / "parts.csv")
    assert table["'=beam_0_im"].tolist() == [1, 0] and not any(name.startswith("=") for name in table)
    doq.export(quantizer, tmp_path / "parts.npy")
    assert np.load(tmp_path / "parts.npy")["power"].tolist() == [0.25, 1]
    with pytest.raises(ValueError, match="MATLAB cannot name"):
        doq.export(quantizer, tmp_path / "parts.mat")


def test_exported_encoders_run_without_doqjax(book, tmp_path):
    states = gains(77).astype(np.float32)
    quantizers = {"exact": book, "learned": doq.learn(book, gains(SMALL), trainer=doq.networks.Adam(max_steps=20))}
    np.save(tmp_path / "states.npy", states)
    for name, quantizer in quantizers.items():
        doq.export(quantizer, tmp_path / f"{name}.jax")
    program = """
import sys, jax, numpy
sys.modules["doqjax"] = None
for name in "exact", "learned":
    encoder = jax.export.deserialize(bytearray(open(name + ".jax", "rb").read()))
    print(encoder.call(numpy.load("states.npy")).tolist())
"""
    lines = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).splitlines()
    assert list(map(json.loads, lines)) == [quantizer.encode(states).tolist() for quantizer in quantizers.values()]
