"""Files that version 0.2.0 saved open, and encode as they did."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from conftest import RATE, reloaded
from flax import serialization

import doqjax as doq

FOLDER = Path(__file__).parent / "released"
KNOWN = np.load(FOLDER / "0.2.0-indices.npz")
OWN = doq.Problem(
    lambda x, g: jnp.log1p(x["power"] * x["split"] * g).sum() - x["power"] / 4,
    {"power": doq.spaces.Box(0, 5), "split": doq.spaces.Simplex(2, 1.0)},
)
NEEDS = {"own": {"problem": OWN}, "own_cost": {"cost": lambda p, g: jnp.exp(-p @ g) + p.sum() / 10}}


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("0.2.0/*.npz")))
def test_a_released_file_encodes_as_it_did_and_survives_saving_again(name, tmp_path):
    options, states = NEEDS.get(name, {}), KNOWN["channels" if name.startswith("channels") else "gains"]
    quantizer = doq.load(FOLDER / "0.2.0" / f"{name}.npz", **options)
    np.testing.assert_array_equal(quantizer.encode(states), KNOWN[name])
    np.testing.assert_array_equal(reloaded(quantizer, tmp_path, **options).encode(states), KNOWN[name])


def test_a_released_solver_state_resumes_from_its_decisions():
    data, solver = (FOLDER / "0.2.0" / "solver.msgpack").read_bytes(), doq.Solver(RATE, KNOWN["gains"], 4)
    state = serialization.from_bytes(solver.init(), data)
    saved = serialization.msgpack_restore(data)["decisions"].T[:4]
    np.testing.assert_allclose(state.decisions[:4], saved)
    while not state.done:
        state = solver.update(state)
    losses = [
        doq.evaluate(q, KNOWN["gains"]).mean_regret for q in (solver.quantizer(state), doq.Quantizer(RATE, saved))
    ]
    assert losses[0] <= losses[1] * (1 + 1e-4)
