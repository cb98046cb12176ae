"""The learned map, utilities that nobody can write down, and the trainable layer."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from conftest import EE, LARGE, RATE, SMALL, channels, gains, reloaded
from flax import nnx

import doqjax as doq
from benchmarks.reference import algorithm
from benchmarks.reference import utilities as reference
from doqjax.networks import Adam, LevenbergMarquardt, Logistic, QuantizerLayer

BRIEF = Adam(max_steps=600)


def loss_against(learned, table, states):
    return 1 - table[learned.encode(states), np.arange(len(states))].mean() / table.max(0).mean()


@pytest.mark.parametrize(("rx", "tx", "power", "most"), [(1, 4, 12, 2e-5), (2, 3, 10, 2e-4)])
def test_the_maps_of_figs_5_and_6(rx, tx, power, most, tmp_path):
    problem = doq.problems.mimo_ee(rx=rx, tx=tx, noise=5, circuit_power=10, max_power=power, rate=1e6)
    members, test = doq.problems.equal_gain(tx, power), channels(50_000, rx, tx, seed=1)
    learned = doq.learn(doq.Quantizer(problem, members), channels(70_000, rx, tx))
    assert loss_against(learned, algorithm.table(reference.mimo_ee, members, test), test) < most
    np.testing.assert_array_equal(reloaded(learned, tmp_path).encode(test), learned.encode(test))


@pytest.mark.parametrize("unit", [1, 1e-12])
@pytest.mark.parametrize("source", ["problem", "labels", "utilities", "noisy"])
def test_learning_from_data_in_any_units(book, source, unit):
    train, test, decisions = gains(30_000), gains(30_000, seed=1), np.asarray(book.decisions, float)
    table = algorithm.table(reference.multiband_ee, decisions, train).T / unit
    noisy = table * np.random.default_rng(0).normal(1, 0.01, table.shape)
    given = {"labels": {"labels": table.argmax(1)}, "utilities": {"utilities": table}, "noisy": {"utilities": noisy}}
    quantizer = doq.Quantizer(EE.replace(noise=unit), decisions) if source == "problem" else decisions
    learned = doq.learn(quantizer, train * unit, trainer=BRIEF, **given.get(source, {}))
    assert loss_against(learned, algorithm.table(reference.multiband_ee, decisions, test), test * unit) < 1e-3


def test_own_module_and_the_papers_network(tmp_path):
    states = gains(SMALL)
    labels = states.argmax(1)
    papers = doq.learn(np.eye(2), states, labels=labels, module=Logistic(2), trainer=LevenbergMarquardt(max_steps=20))
    assert (reloaded(papers, tmp_path).encode(states) == labels).mean() > 0.98
    own = doq.learn(np.eye(2), states, labels=labels, module=nn.Dense(2), trainer=BRIEF)
    assert (reloaded(own, tmp_path, module=nn.Dense(2)).encode(states) == labels).mean() > 0.98
    with pytest.raises(ValueError, match="module="):
        reloaded(own, tmp_path).encode(states)


class Assorted(nnx.Module):
    """It has every kind of state: a shared layer, a list, fixed random arrays, statistics and a random stream."""

    def __init__(self, inputs, seed=0):
        rngs = nnx.Rngs(seed)
        self.mixing = nnx.Variable(rngs.normal((inputs, 8)))
        self.order = jax.random.permutation(rngs(), 8)
        self.sizes = [8, 2]
        shared = nnx.Linear(8, 8, rngs=rngs)
        middle = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.layers = nnx.Sequential(shared, *middle, shared, nnx.Linear(*self.sizes, rngs=rngs))

    def __call__(self, inputs):
        return self.layers((inputs @ self.mixing)[:, self.order])


def snapshot(module):
    graph, state = nnx.split(module)
    return graph, str(jax.tree.leaves(state))


@pytest.mark.parametrize("trainer", [BRIEF, LevenbergMarquardt(max_steps=20)], ids=["adam", "least squares"])
def test_an_nnx_module_is_trained_saved_and_exported_and_never_changed(trainer, tmp_path):
    states, module = gains(SMALL), Assorted(4)
    labels, before = states.argmax(1), snapshot(module)
    learned = doq.learn(np.eye(2), states, labels=labels, module=module, trainer=trainer)
    indices = learned.encode(states)
    assert (indices == labels).mean() > 0.98
    assert snapshot(module) == before
    np.testing.assert_array_equal(learned.encoder.params["fixed"]["mixing"], module.mixing[...])

    module.mixing[...] = 0 * module.mixing[...]
    np.testing.assert_array_equal(jax.jit(type(learned).encode)(learned, states), indices)
    loaded = reloaded(learned, tmp_path, module=lambda inputs: Assorted(inputs, seed=1))
    np.testing.assert_array_equal(loaded.encode(states), indices)
    doq.export(loaded, tmp_path / "book.jax")
    exported = jax.export.deserialize(bytearray((tmp_path / "book.jax").read_bytes()))
    np.testing.assert_array_equal(exported.call(states.astype(np.float32)), indices)
    with pytest.raises(ValueError, match="module="):
        reloaded(learned, tmp_path).encode(states)
    with pytest.raises(ValueError, match=r"not the module that was saved.*'mixing': \(5, 8\)"):
        reloaded(learned, tmp_path, module=Assorted(5)).encode(states)


def test_a_utility_that_calls_an_nnx_module():
    network = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    decisions, states = np.array([[0, 0], [1, -1], [-1, 1], [2, 2]]), gains(SMALL)

    def utility(x, g, network):
        return -((x - network(g)) ** 2).sum()

    problem = doq.Problem(utility, doq.spaces.Box([-9, -9], [9, 9]), params={"network": network})
    other = nnx.Linear(2, 2, rngs=nnx.Rngs(1))
    for module, posed in [(network, problem), (other, problem.replace(network=other))]:
        nearest = ((decisions - np.asarray(module(states))[:, None]) ** 2).sum(-1).argmin(1)
        np.testing.assert_array_equal(doq.Quantizer(posed, decisions).encode(states), nearest)


def test_algorithm_1_with_a_learned_first_step():
    method = doq.methods.Alternating(learned=True, max_steps=15)
    quantizer = doq.design(
        RATE, gains(SMALL), 3, objective="relative", init=[[4, 1], [1, 4], [2.5, 2.5]], method=method
    )
    assert type(quantizer.encoder).__name__ == "Network"
    assert doq.evaluate(quantizer, gains(LARGE, seed=1)).relative_loss < 0.0075


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [0, 1, 2]}, "0 to 1; row 2 holds 2"),
        ({"labels": [0, 1]}, "each of 3 states"),
        ({"utilities": np.ones((3, 3))}, r"shape \(3, 2\)"),
        ({"utilities": [[1, 2], [1, np.nan], [1, 2]]}, "row 1 of the utilities"),
        ({"labels": [0, 1, 1], "module": nn.Dense(5)}, r"to \(n, 2\)"),
        ({"labels": [0, 1, 1], "module": nnx.Linear(3, 2, rngs=nnx.Rngs(0))}, r"shape \(n, 4\) to \(n, 2\).*failed"),
        ({"labels": [0, 1, 1], "module": nnx.Linear}, "must be a flax module"),
        ({}, "labels= or utilities="),
    ],
)
def test_bad_training_data(options, message):
    with pytest.raises(ValueError, match=message):
        doq.learn(np.eye(2), gains(3), **options)


def true_loss(quantizer):
    return doq.evaluate(quantizer, gains(LARGE, seed=1), problem=RATE).relative_loss


@pytest.mark.slow
def test_a_utility_fitted_to_noisy_logs():
    random = np.random.default_rng(3)
    decisions, states = 5 * random.dirichlet([1, 1, 1], 100_000)[:, :2], gains(100_000)
    observed = reference.sum_rate(decisions, states) * random.normal(1, 0.01, 100_000)
    fitted = doq.fit_utility(decisions, states, observed, doq.spaces.Budget(2, 5))
    assert true_loss(doq.design(fitted, states, 4, objective="relative")) < 0.0045
    with pytest.raises(ValueError, match="100000 decisions, 5 states, 100000 utilities"):
        doq.fit_utility(decisions, states[:5], observed, doq.spaces.Budget(2, 5))


@pytest.mark.slow
def test_a_black_box():
    def utility(p, g, noise):
        return float(np.log((1 + p[0] * g[0] / noise) * (1 + p[1] * g[1] / noise)))

    problem = doq.Problem(utility, doq.spaces.Budget(2, 5), params={"noise": 1.0}, black_box=True)
    quantizer = doq.design(problem, gains(100_000), 4, objective="relative")
    assert true_loss(doq.Quantizer(RATE, quantizer.decisions)) < 0.0045
    states = gains(200)
    np.testing.assert_array_equal(quantizer.encode(states), doq.Quantizer(RATE, quantizer.decisions).encode(states))


@pytest.mark.parametrize(
    ("result", "message"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: np.nan, "returned NaN")]
)
def test_a_failing_black_box(result, message):
    problem = doq.Problem(lambda x, g: result() if g > 8 else 1.0, doq.spaces.Box(0, 1), black_box=True)
    with pytest.raises(ValueError, match=f"black box failed at x=.*, g=9.0: .*{message}"):
        doq.design(problem, np.arange(10.0), 2)


def test_a_utility_whose_gradient_is_zero_everywhere():
    problem = doq.Problem(lambda x, g: 1.0 * (abs(x - g).max() < 0.5), doq.spaces.Box([0, 0], [10, 10]))
    centres = np.array([[1, 1], [5, 8], [9, 3]])
    states = centres[np.arange(SMALL) % 3] + np.random.default_rng(0).uniform(-0.45, 0.45, (SMALL, 2))
    assert doq.evaluate(doq.design(problem, states, 3), states).mean_utility > 0.99


@pytest.mark.parametrize("straight_through", [False, True])
def test_the_layer_trains_a_complex_codebook(straight_through):
    problem, states = doq.problems.beamforming(tx=2), channels(SMALL, 2)
    layer = QuantizerLayer(
        problem, reference.project_sphere(np.array([[1, 0.2j], [1, -0.3]])), straight_through=straight_through
    )
    variables, optimizer = layer.init(jax.random.key(0), states), optax.adam(0.03)

    def step(carry, _):
        gradient = jax.grad(lambda v: -layer.apply(v, states, states, method="utility").mean())(carry[0])
        updates, state = optimizer.update(gradient, carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    variables = jax.lax.scan(step, (variables, optimizer.init(variables)), length=200)[0][0]
    beams = layer.quantizer(variables).decisions
    assert abs(jnp.vdot(*beams)) < 0.1  # Two beams are best orthogonal.
    assert (
        np.allclose(layer.apply(variables, states), layer.quantizer(variables)(states), atol=1e-6) == straight_through
    )


def test_the_layer_trains_inside_an_nnx_model():
    problem, states = doq.problems.beamforming(tx=2), channels(SMALL, 2)
    layer = QuantizerLayer(problem, reference.project_sphere(np.array([[1, 0.2j], [1, -0.3]])))
    model = nnx.Sequential(nnx.bridge.ToNNX(layer, rngs=nnx.Rngs(0)).lazy_init(states))
    optimizer = nnx.Optimizer(model, optax.adam(0.03), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: -model.layers[0].utility(states, states).mean())(model))

    for _ in range(200):
        step(model, optimizer)
    assert abs(jnp.vdot(*model.layers[0].decisions())) < 0.1  # Two beams are best orthogonal.
