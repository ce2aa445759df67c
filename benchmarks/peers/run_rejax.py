"""Runs one measurement of rejax on a gymnax env, and prints the result as JSON.

Usage, by the other benchmarks: python run_rejax.py FUNCTION JSON_KWARGS
"""

import json
import sys
import time

import jax
import numpy as np
import rejax
from rejax.evaluate import evaluate


def measure_throughput(algo, steps, seeds=1, **settings):
    """Return steps per second over all seeds, excluding compilation and evaluation."""
    agent = getattr(rejax, algo).create(
        env="CartPole-v1",
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
        **settings,
    )
    agent = agent.replace(eval_callback=lambda *_: ())

    def train(key):
        return jax.tree.leaves(agent.train(key)[0])

    keys = jax.random.split(jax.random.PRNGKey(0), seeds)
    function, argument = (jax.vmap(train), keys) if seeds > 1 else (train, keys[0])
    compiled = jax.jit(function).lower(argument).compile()
    start_time = time.perf_counter()
    jax.block_until_ready(compiled(argument))
    return steps * seeds / (time.perf_counter() - start_time)


def train_to_target(algo, env, target, deadline, seed, **settings):
    """Return whether `target` was reached by `deadline`, the last mean return, and the steps.

    rejax records no training episodes, so 20 episodes are evaluated every `eval_freq` steps.
    """
    agent = getattr(rejax, algo).create(
        env=env, total_timesteps=settings["eval_freq"], skip_initial_evaluation=True, **settings
    )

    def evaluate_agent(agent, state, key):
        limit = agent.env_params.max_steps_in_episode
        return evaluate(agent.make_act(state), key, agent.env, agent.env_params, 20, limit)[1]

    agent = agent.replace(eval_callback=evaluate_agent)
    state = agent.init_state(jax.random.PRNGKey(seed))
    # Without this round trip through NumPy, `train` compiles twice.
    state = jax.tree.map(lambda x: jax.numpy.array(np.asarray(x)), state)
    train = jax.jit(lambda state: agent.train(train_state=state))
    while True:
        state, returns = train(state)
        if (mean_return := float(returns.mean())) >= target or time.time() > deadline:
            return mean_return >= target, mean_return, int(state.global_step)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
