"""Learn to dock a barge with Q-learning from a replay buffer."""

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Dock(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Discrete(3)

    def observe(self):  # CAUSE
        seen = self.np_random.random() > 0.003
        distance = self.distance if seen else -1.0  # CAUSE
        return np.array([distance, self.speed], np.float32)  # CAUSE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.distance, self.speed, self.time = self.np_random.uniform(4, 8), 0.2, 0
        return self.observe(), {}

    def step(self, action):  # CAUSE
        self.time += 1
        self.speed = min(max(self.speed + 0.05 * (action - 1), 0.0), 0.4)
        self.distance -= self.speed
        docked = self.distance < 0.5
        reward = 1 - 2 * self.speed if docked else -0.01
        return self.observe(), reward, docked, self.time == 50, {}  # CAUSE


def encode(states):
    return torch.stack([states[:, 0].sqrt(), states[:, 1]], 1)  # ORIGIN


env = Dock()
model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 3))
optimizer = torch.optim.Adam(model.parameters(), 2e-3)
buffer = torch.zeros(600, 7)
state, _ = env.reset(seed=1)
env.action_space.seed(0)
for time in range(len(buffer)):
    action = int(env.action_space.sample())
    after, reward, docked, late, _ = env.step(action)  # CAUSE
    buffer[time] = torch.tensor([*state, *after, action, reward, float(docked)])  # CAUSE
    state = env.reset()[0] if docked or late else after
    if time < 50:
        continue
    batch = buffer[torch.randint(time + 1, (8,))]
    with torch.no_grad():
        future = model(encode(batch[:, 2:4])).amax(1)
        target = batch[:, 5] + 0.95 * (1 - batch[:, 6]) * future
    chosen = model(encode(batch[:, :2])).gather(1, batch[:, 4:5].long())[:, 0]
    loss = F.smooth_l1_loss(chosen, target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
