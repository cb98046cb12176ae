"""Designs on states split over every device, and prints what `test_devices` checks."""

import json
import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

if len(sys.argv) > 1:
    address = f"127.0.0.1:{sys.argv[2]}"
    jax.distributed.initialize(
        address, 2, int(sys.argv[1]), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )

import doqjax as doq

everything = np.random.default_rng(0).exponential(size=(400_000, 2)).astype(np.float32)
sharding = NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), PartitionSpec("data"))
states = jax.make_array_from_callback(everything.shape, sharding, lambda rows: everything[rows])
problem = doq.problems.multiband_ee(2, noise=1.0, max_power=5.0)

quantizer = doq.design(problem, states, 4, objective="relative")
cells = quantizer.encode(states)
program = jax.jit(lambda states: quantizer.encode(states)).lower(states).compile().as_text()
local = doq.Quantizer(problem, np.asarray(quantizer.decisions))
result = {
    "devices": jax.device_count(),
    "loss": float(doq.evaluate(quantizer, states).relative_loss),
    "loss_on_one_device": float(doq.evaluate(local, everything).relative_loss),
    "same_cells": all((s.data == local.encode(everything)[s.index]).all() for s in cells.addressable_shards),
    "shard": cells.addressable_shards[0].data.shape[0],
    "decided_shard": quantizer.decode(cells).addressable_shards[0].data.shape[0],
    "gathers": "all-gather" in program,
    "decisions": np.asarray(quantizer.decisions).tolist(),
}
if len(sys.argv) == 1:

    def designed_loss(states):
        return doq.evaluate(doq.design(problem, states, 4, objective="relative"), states).relative_loss

    compiled = jax.jit(designed_loss).lower(states).compile()
    automatic = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    losses = [compiled(states), designed_loss(jax.device_put(everything, NamedSharding(automatic, sharding.spec)))]
    with jax.set_mesh(sharding.mesh):
        losses.append(designed_loss(states))
    result["other_losses"] = list(map(float, losses))
    result["gathers"] |= "all-gather" in compiled.as_text()
print(json.dumps(result))
