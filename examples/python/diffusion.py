"""Trains a U-Net from `diffusers`, with its skip connections, to denoise pictures of discs.

sluice run examples/python/diffusion.py parallel.pipeline=2
"""

from typing import Any

import diffusers
import torch

import sluice

# Every rank must draw the same batches.
torch.manual_seed(0)
library: Any = diffusers
model = library.UNet2DModel(
    sample_size=16,
    in_channels=1,
    out_channels=1,
    block_out_channels=(32, 64),
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
)
noiser = library.DDPMScheduler()


def noisy_discs(count: int) -> dict[str, torch.Tensor]:
    grid = torch.cartesian_prod(torch.arange(16.0), torch.arange(16.0))
    discs = torch.cdist(4 + 8 * torch.rand(count, 2), grid).lt(4).view(count, 1, 16, 16) * 2.0 - 1
    noise, timestep = torch.randn_like(discs), torch.randint(1000, (count,))
    # The model's forward does not take `noise`, so only the loss gets it.
    return {"sample": noiser.add_noise(discs, noise, timestep), "timestep": timestep, "noise": noise}


def loss(output: Any, microbatch: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.nn.functional.mse_loss(output.sample, microbatch["noise"])


with sluice.Pipeline(model, noisy_discs(8), loss=loss, optimizer=sluice.AdamW(lr=1e-3)) as pipe:
    for _ in range(20):
        pipe.forward_backward(noisy_discs(8))
        result = pipe.step()
        if pipe.rank == 0:
            print(f"step {result.step} loss {result.loss:.3f}")
    pipe.export("runs/unet")
