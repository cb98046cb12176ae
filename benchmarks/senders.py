"""Several senders and rate tables, against known values and against senders designed one by one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import doqjax as doq
from benchmarks.harness import header, in_new_process, on_five_keys, peak_megabytes, row, timed
from doqjax.teams import one_by_one


def zero_forcing(*beams):
    """Equal powers, and each precoder blind to the other users' beams. The ridge allows for two equal beams."""
    beams = jnp.stack(beams)
    precoders = jnp.linalg.solve(beams @ beams.conj().T + 1e-3 * jnp.eye(len(beams)), beams)
    return precoders / jnp.linalg.norm(precoders, axis=1, keepdims=True) / len(beams) ** 0.5


def zero_forcing_for_two(a, b):
    """The same without a matrix inverse, which is several times quicker."""
    overlap = jnp.vdot(a, b) / 1.001
    precoders = jnp.stack([a - overlap.conj() * b, b - overlap * a])
    return precoders / jnp.linalg.norm(precoders, axis=1, keepdims=True) / 2**0.5


def sum_rate(precoders, channels, noise):
    received = abs(np.einsum("nkt,njt->nkj", channels, precoders)) ** 2
    signal = np.einsum("nkk->nk", received)
    return float(np.log2(1 + signal / (noise + received.sum(2) - signal)).sum(1).mean())


def views(states):
    return list(np.moveaxis(states, 1, 0))


def span(values):
    return f"{min(values):.4f} to {max(values):.4f}"


def one_number():
    header("The best of some uniform gains", "Mean gain, 5 keys", "Best possible", "Cold (s)", "Warm (s)")
    for sizes, best in [((2, 2), 35 / 54), ((8, 8), 2 / 3 - 1 / 1350), ((4,) * 4, None)]:
        train, test = (
            np.random.default_rng(seed).random((count, len(sizes))) for seed, count in enumerate((10**5, 10**6))
        )
        problem = doq.Problem(lambda x, g: x @ g, doq.spaces.Finite(np.eye(len(sizes))))
        design = functools.partial(doq.design, problem, train, sizes, senders=views(train))
        teams, *times = on_five_keys(lambda key, design=design: design(key=key))
        row(
            sizes,
            span([(team(views(test)) * test).sum(1).mean() for team in teams]),
            f"{best:.4f}" if best else "",
            *times,
        )


def fails(rate, snr):
    return jax.nn.sigmoid(-2.5 * (snr - 10 * jnp.log10(2**rate - 1) - 1.5))


def rate_tables():
    header("8 rates, late reports", "Earned, 5 keys", "Known", "Failures, at worst", "Cold (s)", "Warm (s)")
    problem, random = (
        doq.Problem(lambda r, s: r * (1 - fails(r, s)), doq.spaces.Box(0.15, 7.4)),
        np.random.default_rng(0),
    )
    train, test = random.uniform(0, 25, 200_000), random.uniform(0, 25, 2 * 10**6)
    seen, seen_in_test = (snr + 2 * random.normal(size=len(snr)) for snr in (train, test))
    for name, known, options in [
        ("no limit", 2.863, {}),
        ("4% on average", 2.795, {"constraint": (fails, 0.04)}),
        ("4% for each index", 2.784, {"constraint": doq.Limit(fails, 0.04, per_index=True)}),
        ("4% on average, 1% of bits flipped", 2.724, {"constraint": (fails, 0.04), "link": 0.01}),
    ]:
        design = functools.partial(doq.design, problem, train, 8, observations=seen, **options)
        tables, *times = on_five_keys(lambda key, design=design: design(key=key))
        reports = [doq.evaluate(table, test, observations=seen_in_test) for table in tables]
        spent = [
            np.nanmax(each.value if each.by_index is None else each.by_index) for r in reports for each in r.limits
        ]
        row(name, span([r.mean_utility for r in reports]), f"{known}", f"{max(spent):.4f}" if spent else "", *times)


def two_users(keys=5, lengths=(1, 3, 6, 10)):
    header("Bits for each of two users, 64 antennas", f"Sum-rate, {keys} keys", "Published", "Even grid", "Longest (s)")

    def draw(seed, count):
        first, second = jax.random.split(jax.random.key(seed))
        channels = doq.channels.multipath(first, count, antennas=64, users=2, paths=2, max_angle=30, spread=None)
        return np.asarray(channels), views(
            np.asarray(channels + 0.1**0.5 * jax.random.normal(second, channels.shape, complex))
        )

    problem, (train, seen), (test, seen_in_test) = (
        doq.problems.multiuser(users=2, tx=64, noise=0.1),
        draw(0, 200_000),
        draw(1, 100_000),
    )
    for bits in lengths:
        size, published = 2**bits, {1: 4.94, 3: 8.48, 6: 12.14, 10: 13.58}[bits]
        rule = doq.codes.Rule(zero_forcing_for_two, [doq.spaces.Sphere(64, complex)] * 2, (size, size))
        design = functools.partial(doq.design, problem, train, (size, size) if bits <= 3 else rule, senders=seen)
        teams, seconds = zip(
            *(timed(functools.partial(design, key=jax.random.key(k))) for k in range(keys)), strict=True
        )
        grid = (
            np.exp(-1j * np.pi * np.outer((np.arange(size) + 0.5) / size - 0.5, np.arange(64))).astype(np.complex64) / 8
        )
        even = jax.vmap(zero_forcing_for_two)(*(grid[abs(view @ grid.T).argmax(1)] for view in seen_in_test))
        rates = [sum_rate(team(seen_in_test), test, 0.1) for team in teams]
        row(bits, span(rates), f"{published}", f"{sum_rate(even, test, 0.1):.4f}", max(seconds))


def four_senders(keys=5):
    header("Four senders", f"Together, {keys} keys", "One by one", "Gain (%)", "Longest (s)")
    channels = [np.asarray(doq.channels.rayleigh(jax.random.key(seed), (100_000, 4, 4))) for seed in range(2)]
    rule = doq.codes.Rule(zero_forcing, [doq.spaces.Sphere(4, complex)] * 4, (16,) * 4)
    for name, problem, (train, test), size in [
        ("Zero-forcing, 4 bits each", doq.problems.multiuser(users=4, tx=4, noise=0.1), channels, rule),
        (
            "Interfering links, 2 bits each",
            doq.problems.interference(4, noise=0.1, max_power=1.0),
            [abs(h) ** 2 for h in channels],
            (4,) * 4,
        ),
    ]:

        def earned(team, problem=problem, test=test):
            return float(jax.vmap(problem.utility)(team(views(test)), test).mean())

        design = functools.partial(doq.design, problem, train, size, senders=views(train))
        teams, seconds = zip(
            *(timed(functools.partial(design, key=jax.random.key(k))) for k in range(keys)), strict=True
        )
        together, alone = list(map(earned, teams)), earned(one_by_one(problem, train, size, senders=views(train)))
        row(name, span(together), f"{alone:.4f}", 100 * (min(together) / alone - 1), max(seconds))


def _eight_senders():
    train, test = (np.random.default_rng(seed).normal(size=(100_000, 8)) for seed in range(2))
    problem = doq.Problem(lambda x, g: -((x - g) ** 2).sum(), doq.spaces.Box([-6] * 8, [6] * 8))
    teams, *times = on_five_keys(
        lambda key: doq.design(problem, train, doq.codes.Product([16] * 8), senders=views(train), key=key)
    )
    return span([((team(views(test)) - test) ** 2).mean() for team in teams]), 0.0095, peak_megabytes(), *times


def eight_senders():
    header("Eight Gaussian readings of 4 bits: error, 5 keys", "Lloyd-Max", "Memory (MB)", "Cold (s)", "Warm (s)")
    row(*in_new_process(_eight_senders))


def main():
    one_number()
    rate_tables()
    eight_senders()
    four_senders()
    two_users()


if __name__ == "__main__":
    main()
