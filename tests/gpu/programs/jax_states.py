"""Keeps each step's JAX array. The newest may still be in the making when a snapshot is taken."""

import sys

import jax
import jax.numpy as jnp

device, leaky = sys.argv[1], sys.argv[2] == "leaky"
jax.config.update("jax_platforms", "cuda,cpu" if device == "cuda" else "cpu")


@jax.jit
def advance(state):
    return jnp.sin(state) + 0.5


state, states = jnp.ones((512, 512)), []
for _ in range(30):
    state = advance(state.block_until_ready())
    if leaky:
        states.append(state)  # the leak
print(float(state[0, 0]))
