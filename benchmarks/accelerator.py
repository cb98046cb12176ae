"""`encode` and `design` against plain JAX on a GPU or TPU. On a CPU it runs at a small size, as a check."""

import jax

import doqjax as doq
from benchmarks import cases, script
from benchmarks.harness import cold_and_warm, header, row


def encoding(label, case, quantizer, states):
    _, cold, warm = cold_and_warm(lambda: quantizer.encode(states), 10)
    pieces = max(1, len(states) * len(quantizer) // 2**30)  # The script's table has to fit in memory.
    parts = states.reshape(pieces, -1, *states.shape[1:]) if len(states) % pieces == 0 else [states]
    plain = cold_and_warm(lambda: [script.encode(case.jax_utility, quantizer.decisions, part) for part in parts], 5)[2]
    speed = f"{len(quantizer) * len(states) / warm:.2g} values/s"
    row(f"`encode`, {label}", cold, warm, plain / warm, speed)


def designing(label, case, draw, count, size):
    states, test = draw(jax.random.key(0), count), draw(jax.random.key(1), count // 10)
    quantizer, cold, warm = cold_and_warm(lambda: case.design(states, size))
    optimum = case.problem.bind(case.problem.definition.optimum)
    scale = jax.jit(jax.vmap(lambda g: case.problem.utility(optimum(g), g)))(states)
    arguments = (
        case.jax_utility,
        case.problem.space,
        states,
        scale,
        jax.vmap(optimum)(states[:size]),
        jax.random.key(0),
    )
    theirs, _, plain = cold_and_warm(lambda: script.design(*arguments), 2)
    losses = [100 * case.loss(q, test) for q in (quantizer, doq.Quantizer(case.problem, theirs))]
    row(f"`design`, {label}", cold, warm, plain / warm, "loses {:.4g}% against {:.4g}%".format(*losses))
    encoding(label, case, quantizer, states[: count // 10] if size > 64 else states)


def main():
    count = 10**5 if jax.default_backend() == "cpu" else 10**7
    header(f"{jax.devices()[0].device_kind}, {count:,} states", "Cold (s)", "Warm (s)", "× plain JAX", "Result")
    for bands in (2, 8):

        def gains(key, count, bands=bands):
            return doq.channels.exponential(key, (count, bands))

        designing(f"{bands} bands, 64 decisions", cases.efficiency(bands), gains, count, 64)
    line = jax.jit(lambda key, count: doq.channels.multipath(key, count, antennas=64), static_argnums=1)
    designing("64 antennas, 1,024 beams", cases.line_beams(64), line, count, 1024)
