"""Compares steps per second on a GPU with the same machine's CPUs, and with rejax.

python benchmarks/gpu.py --rejax PYTHON
"""

import argparse
import json
import os
import sys
import tempfile

from speed import PEERS, run_json_command

REJAX = PEERS / "run_rejax.py"
SB3_CARTPOLE = "CartPole-v1 --preset sb3"
# Each command's arguments, and the (num_envs, seeds) that give rejax the same work, if any.
ROWS = {
    "CartPole-v1 --num-envs 8 --steps 200k": None,
    "CartPole-v1 --num-envs 64 --steps 1M": None,
    "CartPole-v1 --num-envs 512 --steps 5M": None,
    "CartPole-v1 --steps 100k --seeds 16": None,
    "CartPole-v1 --steps 100k --seeds 64": None,
    f"{SB3_CARTPOLE} --num-envs 4096 --steps 40M": (4096, 1),
    f"{SB3_CARTPOLE} --steps 200k --seeds 64": (8, 64),
    "CartPole-v1 --backend gymnasium --hidden 256,256 --steps 20k": None,
    "CartPole-v1 --backend gymnasium --hidden 512,512 --steps 20k": None,
    "ALE/Pong-v5 --steps 10k --eval-max-steps 10": None,
}


def train_on_device(flags, device):
    shared_flags = ["--eval-every", "1B", "--eval-episodes", "1", "--json", "--device", device]
    with tempfile.TemporaryDirectory() as out:
        return run_json_command(
            sys.executable, "-m", "steadyrl", "train", *flags, *shared_flags, "--out", out
        )


def measure_rejax(python, steps, num_envs, seeds):
    settings = {"num_envs": num_envs, "num_steps": 5, "num_epochs": 1, "num_minibatches": 1}
    settings |= {"max_grad_norm": 0.5, "agent_kwargs": {"activation": "tanh"}}
    settings |= {"algo": "PPO", "steps": steps, "seeds": seeds}
    return run_json_command(python, REJAX, "measure_throughput", json.dumps(settings))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rejax", metavar="PYTHON", default=sys.executable)
    parser.add_argument("--only", default="", help="run only the rows that contain this text")
    arguments = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print("| `steadyrl train` | CPUs | GPU | rejax, GPU |\n" + "| --- " * 4 + "|")
    for command, rejax_workload in ROWS.items():
        if arguments.only in command:
            runs = [train_on_device(command.split(), device) for device in ("cpu", "gpu")]
            rates = [f"{run['steps_per_second']:,.0f}" for run in runs]
            rejax_rate = ""
            if rejax_workload:
                rate = measure_rejax(arguments.rejax, runs[0]["steps"], *rejax_workload)
                rejax_rate = f"{rate:,.0f}"
            print(f"| `{command}` | {' | '.join(rates)} | {rejax_rate} |", flush=True)
