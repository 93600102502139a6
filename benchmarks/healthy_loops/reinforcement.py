"""Reinforcement learning, whose losses and gradients are noisy by nature."""

import copy
import random
from collections import deque

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.distributions import Categorical, Normal

from .common import classification, mlp, update

CELLS = 5
STATES = torch.eye(CELLS)


def walk(cell, action):
    """A corridor that pays only at its far end: the next cell, and whether it is that end."""
    cell = max(0, cell + 2 * action - 1)
    return cell, cell == CELLS - 1


def reinforce(steps=60):
    """REINFORCE with sparse rewards, so that most early episodes give a gradient of exactly zero."""
    policy = mlp(CELLS, 2, nn.Tanh)
    optimizer = optim.Adam(policy.parameters(), lr=3e-3)
    for _ in range(steps):
        cell, log_probs = 0, []
        for _ in range(7):
            choice = Categorical(logits=policy(STATES[cell]))
            action = choice.sample()
            log_probs.append(choice.log_prob(action))
            cell, won = walk(cell, action.item())
            if won:
                break
        returns = float(won) * 0.95 ** torch.arange(len(log_probs)).flip(0)
        update(optimizer, -(torch.stack(log_probs) * returns).sum())
    return [policy]


def ppo(steps=60):
    """PPO with three epochs over each rollout, a clipped ratio and an early stop on the KL."""
    agent = nn.ModuleDict({"actor": mlp(4, 2, nn.Tanh), "critic": mlp(4, 1, nn.Tanh)})
    agent.log_std = nn.Parameter(torch.zeros(2))
    optimizer = optim.Adam(agent.parameters(), lr=3e-3, eps=1e-5)
    for _ in range(max(1, steps // 12)):
        states = torch.randn(128, 4)
        with torch.no_grad():
            old = Normal(agent.actor(states), agent.log_std.exp())
            actions = old.sample()
            old_log_probs = old.log_prob(actions).sum(1)
            rewards = -(actions - states[:, :2]).square().sum(1)
            advantages = rewards - agent.critic(states).squeeze(1)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        for _ in range(3):
            for rows in np.random.permutation(128).reshape(4, 32):
                new = Normal(agent.actor(states[rows]), agent.log_std.exp())
                ratio = (new.log_prob(actions[rows]).sum(1) - old_log_probs[rows]).exp()
                gain = torch.min(ratio * advantages[rows], ratio.clamp(0.8, 1.2) * advantages[rows]).mean()
                value_loss = F.mse_loss(agent.critic(states[rows]).squeeze(1), rewards[rows])
                optimizer.zero_grad()
                (0.5 * value_loss - gain - 0.01 * new.entropy().mean()).backward()
                nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
                optimizer.step()
            if (ratio - 1 - ratio.log()).mean() > 0.05:
                break
    return [agent]


def dqn(steps=60):
    """DQN with a replay buffer that fills first, and a target network copied every 15 steps."""
    online = mlp(CELLS, 2)
    target = copy.deepcopy(online)
    optimizer = optim.AdamW(online.parameters(), lr=3e-3, amsgrad=True)
    replay, cell = deque(maxlen=500), 0
    for step in range(-40, steps):
        with torch.no_grad():
            explore = step < 0 or random.random() < 0.3
            action = random.randrange(2) if explore else online(STATES[cell]).argmax().item()
        following, won = walk(cell, action)
        replay.append((cell, action, following, won))
        cell = 0 if won else following
        if step < 0:
            continue
        before, actions, after, wins = torch.tensor(random.sample(replay, 16)).T
        with torch.no_grad():
            goal = wins + 0.9 * (1 - wins) * target(STATES[after]).amax(1)
        loss = F.smooth_l1_loss(online(STATES[before]).gather(1, actions[:, None]).squeeze(1), goal)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_value_(online.parameters(), 100)
        optimizer.step()
        if step % 15 == 14:
            target.load_state_dict(online.state_dict())
    return [online, target]


def actor_critic(steps=60):
    """One-step actor-critic with two optimizers, on one transition at a time."""
    actor, critic = mlp(CELLS, 2), mlp(CELLS, 1)
    optimizers = optim.Adam(actor.parameters(), lr=1e-3), optim.Adam(critic.parameters(), lr=5e-3)
    cell = 0
    for _ in range(steps):
        choice = Categorical(actor(STATES[cell]).softmax(0))
        action = choice.sample()
        following, won = walk(cell, action.item())
        surprise = (1.0 if won else 0.9 * critic(STATES[following]).detach()) - critic(STATES[cell])
        (-choice.log_prob(action) * surprise.detach()).backward()
        surprise.square().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        cell = 0 if won else following
    return [actor, critic]


def soft_actor_critic(steps=60):
    """SAC on a bandit: twin critics, a delayed actor, and a temperature that is a bare tensor."""
    actor, critics = mlp(3, 2), nn.ModuleList([mlp(4, 1), mlp(4, 1)])
    log_alpha = torch.zeros(1, requires_grad=True)
    opt_actor, opt_critics = optim.Adam(actor.parameters(), 1e-3), optim.Adam(critics.parameters(), 3e-3)
    opt_alpha = optim.Adam([log_alpha], 1e-2)
    for step in range(steps):
        states, actions = torch.randn(32, 3), torch.rand(32, 1) * 2 - 1
        rewards = -(actions - states[:, :1].tanh()).square()
        update(opt_critics, sum(F.mse_loss(q(torch.cat([states, actions], 1)), rewards) for q in critics))
        if step % 2:
            mean, log_std = actor(states).chunk(2, 1)
            policy = Normal(mean, log_std.clamp(-5, 2).exp())
            raw = policy.rsample()
            log_prob = policy.log_prob(raw) - (1 - raw.tanh() ** 2 + 1e-6).log()
            value = torch.min(*(q(torch.cat([states, raw.tanh()], 1)) for q in critics))
            update(opt_actor, (log_alpha.exp().item() * log_prob - value).mean())
            update(opt_alpha, -(log_alpha * (log_prob.detach() - 1)).mean())
    return [actor, critics]


def preference_tuning(steps=60):
    """DPO against a frozen copy, so that the loss starts at exactly log 2."""
    policy = mlp()
    reference = copy.deepcopy(policy).eval().requires_grad_(False)
    optimizer = optim.RMSprop(policy.parameters(), lr=1e-3)
    prompts, chosen = classification()
    pairs = torch.stack([chosen, (chosen + torch.randint_like(chosen, 1, 4)) % 4], 1)
    for rows in torch.randint(len(prompts), (steps, 16)):
        with torch.no_grad():
            before = reference(prompts[rows]).log_softmax(1)
        gains = (policy(prompts[rows]).log_softmax(1) - before).gather(1, pairs[rows])
        update(optimizer, -F.logsigmoid(0.1 * (gains[:, 0] - gains[:, 1])).mean())
    return [policy]


KINDS = [reinforce, ppo, dqn, actor_critic, soft_actor_critic, preference_tuning]
