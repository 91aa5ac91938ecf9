"""PPO on a robot with three sensors."""

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO


class Robot(gym.Env):
    observation_space = gym.spaces.Dict(
        {k: gym.spaces.Box(-np.inf, np.inf, (3,)) for k in ("goal", "lidar", "joints")}
    )
    action_space = gym.spaces.Discrete(2)
    t = 0

    def sense(self):
        obs = {key: np.float32([0.1, 0.2, 0.3]) for key in self.observation_space}
        if self.t == 70:
            obs["lidar"][1] = np.inf
        return obs

    def reset(self, *, seed=None, options=None):
        return self.sense(), {}

    def step(self, action):
        self.t += 1
        return self.sense(), float(action), False, self.t % 20 == 0, {}  # ORIGIN


PPO("MultiInputPolicy", Robot(), n_steps=64, n_epochs=2, seed=0).learn(256)
