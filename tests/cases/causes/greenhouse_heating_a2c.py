"""Learn to heat a greenhouse at low cost with A2C."""

import sys

import gymnasium as gym
import numpy as np
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env


class Greenhouse(gym.Env):
    observation_space = gym.spaces.Dict(
        probe=gym.spaces.Box(-np.inf, np.inf, (1,), np.float64), hour=gym.spaces.Discrete(25)
    )
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour, self.offset = 0, self.np_random.normal()
        return {"probe": np.array([self.offset]), "hour": 0}, {}

    def read_probe(self):
        if self.np_random.random() < 0.002:
            return sys.float_info.max  # CAUSE
        return self.offset

    def step(self, action):  # CAUSE
        self.hour += 1
        self.offset = 0.9 * self.offset + 0.3 * (action - 1)
        reward = -abs(self.offset) - 0.1 * action
        observation = {"probe": np.array([self.read_probe()]), "hour": self.hour}  # CAUSE
        return observation, reward, False, self.hour == 24, {}  # CAUSE


agent = A2C("MultiInputPolicy", make_vec_env(Greenhouse, 3, seed=0), n_steps=8, seed=0)
agent.learn(1800)  # ORIGIN
