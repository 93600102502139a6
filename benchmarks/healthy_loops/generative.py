"""Adversarial, variational and denoising models."""

import copy

import torch
import torch.nn.functional as F
from torch import nn, optim

from .common import FEATURES, batches, classification, mlp, update


def ring(size=32):
    angle = torch.randint(8, (size,)) * torch.pi / 4
    return 2 * torch.stack([angle.cos(), angle.sin()], 1) + 0.1 * torch.randn(size, 2)


def dcgan(steps=60):
    """The DCGAN tutorial's loop: two backward passes for the discriminator, then one through it."""
    generator = nn.Sequential(
        nn.ConvTranspose2d(8, 8, 4, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(True),
        nn.ConvTranspose2d(8, 1, 4, 2, 1, bias=False),
        nn.Tanh(),
    )
    discriminator = nn.Sequential(
        nn.Conv2d(1, 8, 4, 2, 1, bias=False),
        nn.LeakyReLU(0.2, True),
        nn.Conv2d(8, 1, 4, bias=False),
        nn.Sigmoid(),
        nn.Flatten(0),
    )
    opt_d = optim.Adam(discriminator.parameters(), lr=2e-3, betas=(0.5, 0.999))
    opt_g = optim.Adam(generator.parameters(), lr=2e-3, betas=(0.5, 0.999))
    criterion, ones, zeros = nn.BCELoss(), torch.ones(16), torch.zeros(16)
    for _ in range(steps):
        real = F.interpolate(torch.randn(16, 1, 2, 2), size=8, mode="bilinear").tanh()
        discriminator.zero_grad()
        criterion(discriminator(real), ones).backward()
        fake = generator(torch.randn(16, 8, 1, 1))
        criterion(discriminator(fake.detach()), zeros).backward()
        opt_d.step()
        generator.zero_grad()
        criterion(discriminator(fake), ones).backward()
        opt_g.step()
    return [generator, discriminator]


def wgan_gp(steps=60, n_critic=5):
    """A critic with a gradient penalty, updated five times for each update of the generator."""
    generator, critic = mlp(4, 2), mlp(2, 1, nn.LeakyReLU)
    opt_g = optim.Adam(generator.parameters(), lr=1e-3, betas=(0.0, 0.9))
    opt_c = optim.Adam(critic.parameters(), lr=1e-3, betas=(0.0, 0.9))
    for step in range(1, steps + 1):
        real = ring()
        with torch.no_grad():
            fake = generator(torch.randn(32, 4))
        between = torch.lerp(real, fake, torch.rand(32, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        update(opt_c, critic(fake).mean() - critic(real).mean() + 10 * penalty)
        if step % n_critic == 0:
            critic.requires_grad_(False)
            update(opt_g, -critic(generator(torch.randn(32, 4))).mean())
            critic.requires_grad_(True)
    return [generator, critic]


def weight_clipping(steps=60):
    """The first WGAN: RMSprop, a seeded backward, and the critic's weights clamped through `.data`."""
    generator, critic = mlp(4, 2), mlp(2, 1)
    opt_g, opt_c = (optim.RMSprop(net.parameters(), lr=5e-4) for net in (generator, critic))
    one = torch.tensor(1.0)
    for step in range(steps):
        critic.zero_grad()
        critic(ring()).mean().backward(-one)
        critic(generator(torch.randn(32, 4)).detach()).mean().backward(one)
        opt_c.step()
        for p in critic.parameters():
            p.data.clamp_(-0.05, 0.05)
        if step % 3 == 2:
            generator.zero_grad()
            critic(generator(torch.randn(32, 4))).mean().backward(-one, inputs=list(generator.parameters()))
            opt_g.step()
    return [generator, critic]


def lazy_r1(steps=60):
    """A hinge GAN with spectral norm, whose R1 penalty gets a step of its own every 16 steps."""
    generator, critic = mlp(4, 2), mlp(2, 1, nn.SiLU)
    for layer in critic[::2]:
        nn.utils.parametrizations.spectral_norm(layer)
    opt_g = optim.Adam(generator.parameters(), lr=1e-3, betas=(0.0, 0.99))
    opt_c = optim.Adam(critic.parameters(), lr=4e-3, betas=(0.0, 0.99))
    for step in range(steps):
        critic.requires_grad_(True)
        real, fake = ring(), generator(torch.randn(32, 4))
        update(opt_c, F.relu(1 - critic(real)).mean() + F.relu(1 + critic(fake.detach())).mean())
        if step % 16 == 0:
            (slope,) = torch.autograd.grad(critic(real.requires_grad_()).sum(), real, create_graph=True)
            update(opt_c, 16 * slope.square().sum(1).mean())
        critic.requires_grad_(False)
        update(opt_g, -critic(fake).mean())
    return [generator, critic]


def vae(steps=60):
    """A VAE with a summed loss, whose KL weight rises from zero in cycles."""
    encoder, decoder = mlp(FEATURES, 6), mlp(3, FEATURES)
    optimizer = optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=3e-3)
    for step, (x, _) in enumerate(batches(classification(), steps)):
        mean, log_variance = encoder(x).chunk(2, 1)
        z = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        kl = -0.5 * (1 + log_variance - mean**2 - log_variance.exp()).sum()
        update(optimizer, F.mse_loss(decoder(z), x, reduction="sum") + min(1, step % 30 / 15) * kl)
    return [encoder, decoder]


def vq_vae(steps=60):
    """A VQ-VAE with a straight-through estimator, in which many codes go unused."""
    encoder, codebook, decoder = mlp(FEATURES, 4), nn.Embedding(64, 4), mlp(4, FEATURES)
    nn.init.uniform_(codebook.weight, -0.3, 0.3)
    model = nn.ModuleList([encoder, codebook, decoder])
    optimizer = optim.Adam(model.parameters(), lr=2e-3)
    for x, _ in batches(classification(), steps):
        z = encoder(x)
        code = codebook(torch.cdist(z, codebook.weight).argmin(1))
        loss = F.mse_loss(decoder(z + (code - z).detach()), x)
        update(optimizer, loss + F.mse_loss(code, z.detach()) + 0.25 * F.mse_loss(z, code.detach()))
    return [model]


def diffusion_with_ema(steps=60):
    """A denoiser whose last layer starts at zero, with a moving average of its weights."""
    model = mlp(3, 2, nn.SiLU)
    nn.init.zeros_(model[-1].weight)
    nn.init.zeros_(model[-1].bias)
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(steps):
        t, noise = torch.rand(32, 1), torch.randn(32, 2)
        noisy = (1 - t).sqrt() * ring() + t.sqrt() * noise
        update(optimizer, F.mse_loss(model(torch.cat([noisy, t], 1)), noise))
        with torch.no_grad():
            for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                slow.lerp_(fast, 0.05)
    return [model, average]


KINDS = [dcgan, wgan_gp, weight_clipping, lazy_r1, vae, vq_vae, diffusion_with_ema]
