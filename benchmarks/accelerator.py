"""`encode` and `design` against plain JAX on a GPU or TPU. On a CPU it runs at a small size, as a check."""

import jax

import doqjax as doq
from benchmarks import cases, script
from benchmarks.harness import cold_and_warm, header, row


def main():
    count = 10**5 if jax.default_backend() == "cpu" else 10**7
    header(jax.devices()[0].device_kind, "Cold (s)", "Warm (s)", "× plain JAX", "Result")
    case, key = cases.efficiency(2), jax.random.key(0)
    states = doq.channels.exponential(key, (count, 2))
    quantizer = case.design(states, 64)
    _, cold, warm = cold_and_warm(lambda: quantizer.encode(states), 10)
    plain = cold_and_warm(lambda: script.encode(case.jax_utility, quantizer.decisions, states), 10)[2]
    row(
        f"`encode`, {count:,} states, 2 bands, 64 decisions",
        cold,
        warm,
        plain / warm,
        f"{64 * count / warm:.2g} values/s",
    )

    case, states = cases.efficiency(8), doq.channels.exponential(key, (count, 8))
    quantizer, cold, warm = cold_and_warm(lambda: case.design(states, 64))
    best = jax.vmap(case.problem.bind(case.problem.definition.optimum))(states)
    arguments = (
        case.jax_utility,
        case.problem.space,
        states,
        jax.vmap(case.problem.utility)(best, states),
        best[:64],
        key,
    )
    theirs, _, plain = cold_and_warm(lambda: script.design(*arguments), 1)
    losses = [100 * case.loss(q, case.states(10**6, 1)) for q in (quantizer, doq.Quantizer(case.problem, theirs))]
    row(
        f"`design`, {count:,} states, 8 bands, 64 decisions",
        cold,
        warm,
        plain / warm,
        "loses {:.3g}% against {:.3g}%".format(*losses),
    )
