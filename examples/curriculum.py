"""Curriculum learning: the grid grows with the success rate. Evaluation uses the largest grid.

pip install minigrid && python examples/curriculum.py
"""

import tempfile

from minigrid.envs import DoorKeyEnv

import steadyrl

MIN_SIZE, MAX_SIZE = 5, 10


class ResizableDoorKeyEnv(DoorKeyEnv):
    def __init__(self, size=MIN_SIZE):
        super().__init__(size=size, max_steps=300)
        self.size = size

    def reset(self, *, seed=None, options=None):
        self.width = self.height = self.size
        return super().reset(seed=seed, options=options)

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        return observation, reward, terminated, truncated, {"is_success": reward > 0}


if __name__ == "__main__":
    settings = {"eval_env_kwargs": {"size": MAX_SIZE}, "score_by": "success_rate", "steps": 200_000}
    run_directory, size = tempfile.mkdtemp(prefix="curriculum-", dir="."), MIN_SIZE
    with steadyrl.Trainer(ResizableDoorKeyEnv, out=run_directory, **settings) as trainer:
        while not trainer.finished:
            if (trainer.advance(5_000).success_rate or 0) > 0.9 and size < MAX_SIZE:
                size += 1
                trainer.envs.set("size", size)
            trainer.log(size=size)
    policy = steadyrl.load(run_directory)
    observation, _ = ResizableDoorKeyEnv(MAX_SIZE).reset()
    print(f"Saved in {run_directory}. First action: {policy.act(observation)}")
    print(f"Success rate in the largest rooms: {trainer.summary['success_rate']}")
