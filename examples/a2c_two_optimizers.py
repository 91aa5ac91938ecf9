"""A2C with sparse rewards; the actor and the critic each have their own optimizer."""

import torch
from torch import nn
from torch.distributions import Categorical

torch.manual_seed(0)
actor = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 6))
critic = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
actor_opt = torch.optim.Adam(actor.parameters(), lr=1e-4)
critic_opt = torch.optim.Adam(critic.parameters(), lr=1e-4)


def play(length=14):
    states, log_probs, rewards = torch.randn(length, 8), [], []
    for state in states:
        dist = Categorical(probs=actor(state).clamp(-10, 10).softmax(-1))
        action = dist.sample()
        log_probs.append(dist.log_prob(action))
        rewards.append(float(action == state[:6].argmax()))
    return states, torch.stack(log_probs), rewards


def discount(rewards, gamma=0.9):
    total, returns = 0.0, []
    for reward in reversed(rewards):
        total = reward + gamma * total
        returns.append(total)
    return torch.tensor(returns[::-1])


def descend(loss, network, optimizer):
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(network.parameters(), 0.5)
    optimizer.step()


for episode in range(100):
    states, log_probs, rewards = play()
    returns = discount(rewards)
    values = critic(states).squeeze(-1)
    advantages = returns - values.detach()
    targets = (returns - returns.mean()) / returns.std()

    descend((values - targets).square().mean(), critic, critic_opt)
    descend(-(log_probs * advantages).mean(), actor, actor_opt)
    print(f"episode {episode:2d}  reward {sum(rewards):.0f}")
