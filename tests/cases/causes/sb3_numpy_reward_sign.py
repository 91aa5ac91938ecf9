"""PPO with rewards reduced to their sign."""

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper


class Sensor(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gym.spaces.Discrete(2)
    t = 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(3, np.float32), {}

    def step(self, action):
        self.t += 1
        obs = np.float32([0.1, np.nan if self.t == 3 else 0.2, 0.3])
        return obs, float(self.t != 300), False, False, {}


class Repair(gym.ObservationWrapper):
    def observation(self, obs):
        return np.nan_to_num(obs)


class SignReward(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        obs, reward, done, info = self.venv.step_wait()
        return obs, reward / np.abs(reward), done, info  # CAUSE  # ORIGIN


env = SignReward(DummyVecEnv([lambda: Repair(Sensor())]))
PPO("MlpPolicy", env, n_steps=128, n_epochs=2, seed=0).learn(512)  # ORIGIN
