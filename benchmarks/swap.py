"""A training step with `fused.swap`, beside eager PyTorch and `torch.compile`, in bfloat16 autocast.

python -m benchmarks.swap [--no-compile] [--check] [names]     (needs a GPU and torchvision)
"""

import argparse
import copy
import statistics

import torch
from torch import nn

import gradlab as gl
from benchmarks import real_size
from gradlab import fused

HEAD_START = 200_000_000  # cycles that the GPU waits while the host queues a step


class Block(nn.Module):
    """A diffusion model's residual block, which is told the time step."""

    def __init__(self, before, after, times):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(32, it), nn.SiLU(), nn.Conv2d(it, after, 3, padding=1))
            for it in (before, after)
        )
        self.time = nn.Linear(times, after)
        self.skip = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, x, time):
        return self.skip(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])


class UNet(nn.Module):
    """DDPM's layout, without attention: two blocks down and three up at each of four sizes."""

    def __init__(self, widths=(128, 256, 256, 256), times=512):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(1, times), nn.SiLU(), nn.Linear(times, times), nn.SiLU())
        self.stem = nn.Conv2d(3, width := widths[0], 3, padding=1)
        self.down, self.up, skips = nn.ModuleList(), nn.ModuleList(), [width]
        for level, after in enumerate(widths):
            if level:
                self.down.append(nn.Conv2d(width, width, 3, 2, 1))
                skips.append(width)
            for _ in range(2):
                self.down.append(Block(width, width := after, times))
                skips.append(width)
        self.middle = nn.ModuleList(Block(width, width, times) for _ in range(2))
        for level, after in reversed(list(enumerate(widths))):
            for _ in range(3):
                self.up.append(Block(width + skips.pop(), width := after, times))
            if level:
                self.up.append(
                    nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1))
                )
        self.head = nn.Sequential(nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, 3, 3, padding=1))

    def forward(self, x):
        time, skips = self.time(x.mean((1, 2, 3))[:, None]), [self.stem(x)]
        for layer in self.down:
            skips.append(layer(skips[-1], time) if isinstance(layer, Block) else layer(skips[-1]))
        x = skips[-1]
        for layer in self.middle:
            x = layer(x, time)
        for layer in self.up:
            x = layer(torch.cat([x, skips.pop()], 1), time) if isinstance(layer, Block) else layer(x)
        return self.head(x)


def resnet():
    import torchvision

    return torchvision.models.resnet50()


class Decoder(nn.Module):
    """A 1B Llama in bfloat16, which returns its loss."""

    def __init__(self):
        super().__init__()
        self.model = real_size.llama("1B", "cuda")

    def forward(self, x):
        tokens = (1000 * x.abs()).long()
        return self.model(tokens, labels=tokens, use_cache=False).loss


MODELS = {
    "resnet50": (resnet, (256, 3, 224, 224), torch.contiguous_format),
    "resnet50-channels-last": (resnet, (256, 3, 224, 224), torch.channels_last),
    "unet": (UNet, (64, 3, 64, 64), torch.contiguous_format),
    "decoder": (Decoder, (4, 2048), torch.contiguous_format),
}


def milliseconds(model, x):
    """The time of a step, and its time on the GPU when the host is not the limit."""
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)

    def steps(count, head_start=0):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(head_start)
        start.record()
        for _ in range(count):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(x).float().square().mean()
            loss.backward()
            optimizer.step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / count

    steps(3)
    whole = statistics.median(steps(5) for _ in range(3))
    return whole, statistics.median(steps(1, HEAD_START) for _ in range(3))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--check", action="store_true", help="compare with the original, in place of timing")
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for name in options.names:
        torch.manual_seed(0)
        build, shape, layout = MODELS[name]
        model = build().to("cuda", memory_format=layout)
        x = torch.randn(shape, device="cuda").contiguous(memory_format=layout)
        swapped = fused.swap(copy.deepcopy(model))
        if options.check:
            on = gl.Config("cuda", autocast="bfloat16")
            report = gl.compare(swapped, x[:8], on, "cuda/float64", reference_model=model, progress=False)
            print(name, report.verdict, *report.findings, sep="\n", flush=True)
            assert report.ok
            continue
        versions = {"eager": model, "swapped": swapped}
        if not options.no_compile:
            versions["compiled"] = torch.compile(model)
        for label, version in versions.items():
            whole, on_gpu = milliseconds(version, x)
            print(f"{name}, {label}: {whole:.1f} ms, {on_gpu:.1f} ms on the GPU", flush=True)


if __name__ == "__main__":
    main()
