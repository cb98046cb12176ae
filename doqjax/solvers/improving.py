"""Gradient ascent of a whole codebook: soft steps with optax on batches, then hard steps on fixed states."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from doqjax.engine.blocks import Blur
from doqjax.solvers import ascent, noise
from doqjax.solvers.cells import Totals, assign, code_lengths, loss_of, totals
from doqjax.solvers.job import Job
from doqjax.solvers.schedule import Round
from doqjax.trees import where


def decision_adam(learning_rate: float = 0.05, b1: float = 0.8, b2: float = 0.95) -> optax.GradientTransformation:
    """Adam with one step size for each decision, a row of the parameters.

    Adam's own step sizes, one for each coordinate, turn a step along a budget into one across it, which the
    projection then cancels.
    """

    def init(params: Any) -> Any:
        return jnp.zeros_like(params), jnp.zeros_like(params[:, :1]), jnp.zeros(())

    def update(updates: Any, state: Any, params: Any = None) -> Any:
        mean, square, seen = state
        mean = optax.incremental_update(updates, mean, 1 - b1)
        square = optax.incremental_update((updates**2).sum(1, keepdims=True), square, 1 - b2)
        seen = b2 * seen + 1 - b2
        return mean * lax.rsqrt(square / seen + 1e-30), (mean, square, seen)

    return optax.chain(optax.GradientTransformation(init, update), optax.scale_by_learning_rate(learning_rate))


class Result(NamedTuple):
    decisions: Array
    prices: Array
    worth: Array
    missed: Array
    rate: Array
    known: Array

    @property
    def scale(self) -> Array:
        return abs(loss_of(self.known))


class _Loop(NamedTuple):
    step: Array
    stalled: Array
    settled: Array  # Whether the last step gained next to nothing.
    climb: ascent.Climb
    prices: Array
    optimizer: Any
    best: Result


def improve(
    optimizer: optax.GradientTransformation, job: Job, this: Round, start: Result, seed: Array
) -> tuple[Result, Array, Array]:
    """The best that the hard steps met, the steps taken, and whether they settled.

    One loop takes both kinds of step, so that the utility and its gradient compile once.
    """
    radius = radius_of(job, start.decisions)
    # A cell that is far from all others is much smaller than its radius, and the last steps must not leave it.
    extent = 4 * jnp.sqrt(2 * start.rate * _cell_losses(start.known))
    reach = (
        jnp.where((this.slack == 0) | (start.rate == 0), radius, jnp.clip(extent, 0.01 * radius, radius)) * this.pace
    )
    apart = start.missed.sum() > -start.known[1].sum()  # The runner-up decisions would more than double the loss.
    soft_steps = (this.soft_steps * jnp.where(apart, this.haste, 1)).astype(int)
    state_words = noise.bits(seed, (job.width,))
    slopes = job.model.trace.differentiable

    def measure(loop: _Loop, soft: Array, left: Array) -> Totals:
        size = jnp.where(soft & (this.heat > 0), this.heat * start.scale * left**2, 0)
        words = noise.bits(noise.mix(seed, loop.step), (job.capacity,))
        blur = Blur(size, words, state_words) if slopes else None
        return totals(
            job,
            loop.climb.trial,
            lambda _, rows: assign(job, loop.climb.trial, loop.prices, rows, blur),
            first=jnp.where(soft, loop.step * this.batch, 0),
            count=jnp.where(soft, this.batch, this.blocks),
            versus=loop.climb.point if slopes else None,
            gradients=slopes,
        )

    def move(loop: _Loop, sums: Totals, soft: Array, left: Array) -> _Loop:
        mass = jnp.maximum(sums.mass, 1e-30)
        gradient = sums.gradient / mass
        gain, negligible = jnp.where(soft, 0, sums.gain / mass), 3e-4 * _cell_losses(sums.known)
        climb, momentum = ascent.judge(loop.climb, gain, gradient, job.unit, 0.1 * radius, negligible)
        # A soft step first probes a short way, to find the part of the gradient that the space allows.
        rate = jnp.where(soft, 0.1 * radius / ascent.steepness(gradient), climb.rate)
        ahead = job.project(climb.point + rate * climb.gradient * job.unit) - climb.point
        allowed = ahead / job.unit / rate * radius * sums.mass / mass.max()
        updates, state = optimizer.update(-allowed.T, loop.optimizer, (climb.point / job.unit).T)
        softly = jnp.transpose(updates) * job.unit * (reach * left)
        firmly = ahead + momentum
        if job.model.trace.smooth:  # Other spaces may have no decisions between two that are far apart.
            firmly *= jnp.minimum(1, 0.5 * radius / jnp.linalg.norm(firmly / job.unit, axis=0))
        trial = job.project(climb.point + jnp.where(soft, softly, firmly))
        point, rate = where(soft, (trial, loop.climb.rate), (climb.point, climb.rate))
        return loop._replace(
            climb=ascent.Climb(point, jnp.where(soft, 0, climb.gradient), trial, rate), optimizer=state
        )

    def step(loop: _Loop) -> _Loop:
        soft = loop.step < soft_steps
        left = jnp.where(soft, 1 - loop.step / jnp.maximum(soft_steps, 1), 0)
        sums = measure(loop, soft, left)
        worth, prices = sums.worth.sum() / sums.mass.sum(), loop.prices
        if job.rate_price is not None:
            prices = job.rate_price * code_lengths(sums.sent) + 0 * prices
            worth -= jnp.nansum(prices * sums.sent) / sums.sent.sum()
            prices = jnp.where(soft, 0.9 * loop.prices + 0.1 * prices, prices)
        missed = jnp.where(sums.sent > 0, sums.missed, -1)
        result = Result(loop.climb.trial, loop.prices, worth, missed, loop.climb.rate, sums.known)
        # A challenger that gains little compared with how far it lags will not catch up.
        lag = jnp.where(this.chase > 0, this.chase * (start.worth - worth), 0)
        gained = worth - loop.best.worth > jnp.maximum(this.tolerance * result.scale, lag)
        loop = loop._replace(
            step=loop.step + 1,
            stalled=jnp.where(gained, 0, loop.stalled + 1),
            settled=worth - loop.best.worth <= 2e-3 * result.scale,
            prices=prices,
            best=where(~soft & (worth > loop.best.worth), result, loop.best),
        )
        return move(loop, sums, soft, left) if slopes else loop

    def busy(loop: _Loop) -> Array:
        return (loop.step <= soft_steps + this.hard_steps) & (loop.stalled < jnp.where(this.chase > 0, 2, 4))

    zero, nothing = jnp.zeros((), int), start._replace(worth=jnp.array(-jnp.inf, float))
    climb = ascent.Climb.at(start.decisions)._replace(rate=start.rate)
    last = lax.while_loop(
        busy, step, _Loop(zero, zero, zero > 0, climb, start.prices, optimizer.init(climb.point.T), nothing)
    )
    return last.best, last.step - 1, last.settled | (job.jumps & (this.hard_steps == 0))


def _cell_losses(known: Array) -> Array:
    return abs(known[1]) / jnp.maximum(known[0], 1e-30)


def radius_of(job: Job, decisions: Array) -> Array:
    """Each decision's distance to its nearest neighbour, in units."""
    scaled = decisions / job.unit
    used = jnp.arange(decisions.shape[1]) < job.size

    def nearest(z: Array) -> Array:
        squares = ((scaled - z[:, None]) ** 2).sum(0)
        least = jnp.where((squares > 1e-10) & used, squares, jnp.inf).min()
        return jnp.sqrt(jnp.where(least < jnp.inf, least, len(decisions)))

    return lax.map(nearest, scaled.T, batch_size=min(256, len(used)))
