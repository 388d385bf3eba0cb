"""A small gated PixelCNN that learns online and gives pseudo-counts, after Ostrovski et al. (2017).

It has the interface of `cts.CTS`, so `states_sql_atari.train(args, density=PixelCNN())` trains with it. A frame's
prediction gain is what one RMSProp step on that frame would add to its log-probability. A query takes that step on
copies of the weights and of RMSProp's state, and undoes it by dropping them.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value
from torch.nn.utils import parameters_to_vector

import cts

KERNEL, CHANNELS, BLOCKS, HEAD_CHANNELS = 7, 16, 2, 64
LEARNING_RATE, DECAY, EPSILON = 1e-3, 0.95, 1e-4  # RMSProp's
GAIN_SCALE = 0.1  # c in c·PG/√t


class MaskedConv(nn.Conv2d):
    """Shows each pixel only those before it in reading order: the rows above, and its own row to the left."""

    def __init__(self) -> None:
        super().__init__(1, CHANNELS, KERNEL, padding=KERNEL // 2)
        self.mask = nn.Buffer(torch.arange(KERNEL**2).view(KERNEL, KERNEL) < KERNEL**2 // 2, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight * self.mask, self.bias, padding=self.padding)


class GatedBlock(nn.Module):
    """x + W·(tanh(U·x) ⊙ σ(V·x)) at each pixel, with channels last."""

    def __init__(self) -> None:
        super().__init__()
        self.signal, self.gate, self.out = (nn.Linear(CHANNELS, CHANNELS) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.out(self.signal(x).tanh() * self.gate(x).sigmoid())


class Network(nn.Module):
    """Symbols [B, H, W] → each pixel's log-probabilities [B, H, W, levels], given the pixels before it."""

    def __init__(self, levels: int) -> None:
        super().__init__()
        self.levels = levels
        self.context = MaskedConv()  # the only layer that mixes pixels: a linear layer on channels is a 1×1 convolution
        self.blocks = nn.Sequential(*(GatedBlock() for _ in range(BLOCKS)))
        self.head = nn.Sequential(
            nn.ReLU(), nn.Linear(CHANNELS, HEAD_CHANNELS), nn.ReLU(), nn.Linear(HEAD_CHANNELS, levels)
        )

    def forward(self, symbols: Tensor) -> Tensor:
        features = self.context(symbols[:, None] / (self.levels - 1)).permute(0, 2, 3, 1).contiguous()
        return self.head(self.blocks(features)).log_softmax(3)


class Step(NamedTuple):
    """A frame's log ρ before a step on it, and the weights and RMSProp's state after."""

    log_prob: Tensor
    weights: dict[str, Tensor]
    mean_square: Tensor
    velocity: Tensor


class PixelCNN(nn.Module):
    """Every method takes grey uint8 frames [B, H, W] of any size. Queries return float64 [B] and change nothing.

    RMSProp's state is kept in buffers, so `state_dict` and `to` carry all that the model has learnt. Each frame needs
    a gradient of its own, so a batch costs as much as its frames one by one.
    """

    def __init__(self, size: int = 42, levels: int = 8, momentum: float = 0.9) -> None:
        super().__init__()
        if size < 1 or not 2 <= levels <= 256:
            raise ValueError(f"PixelCNN needs size ≥ 1 and 2 to 256 levels, not size={size} and levels={levels}")
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum must be at least 0 and below 1, not {momentum}")
        self.size, self.levels, self.momentum = size, levels, momentum
        self.network = Network(levels).requires_grad_(False)  # `_step` takes its gradients with torch.func
        weights = parameters_to_vector(self.network.parameters())
        self.mean_square = nn.Buffer(torch.ones_like(weights))  # the running mean of the squared gradient
        self.velocity = nn.Buffer(torch.zeros_like(weights))  # the last step
        self.frames_seen = nn.Buffer(torch.zeros((), dtype=torch.int64))

    def update(self, frames: Tensor) -> None:
        """Learn from the frames in order, with one step on each."""
        for symbols in self._symbols(frames):
            step = self._step(symbols[None])
            for name, weight in self.network.named_parameters():
                weight.copy_(step.weights[name])
            self.mean_square.copy_(step.mean_square)
            self.velocity.copy_(step.velocity)
            self.frames_seen.add_(1)

    def pseudo_count(self, frames: Tensor) -> Tensor:
        """n (5.1) from the gain c·max(PG, 0)/√t after t frames. The step size is constant, so PG would not decay."""
        log_prob, gain = self._log_prob_and_gain(frames)
        t = self.frames_seen.double()
        return cts.count_from_gain(log_prob, GAIN_SCALE * gain.clamp(min=0) / t.clamp(min=1).sqrt(), limit=t)

    def log_prob(self, frames: Tensor) -> Tensor:
        """log ρ."""
        return self._log_prob(dict(self.network.named_parameters()), self._symbols(frames))

    def prediction_gain(self, frames: Tensor) -> Tensor:
        """PG = log ρ′ − log ρ (5.2), neither scaled nor clipped. A step can lower ρ, so PG can be negative."""
        _, gain = self._log_prob_and_gain(frames)
        return gain

    def extra_repr(self) -> str:
        return f"size={self.size}, levels={self.levels}, momentum={self.momentum}"

    def _symbols(self, frames: Tensor) -> Tensor:
        return cts.quantise(frames, self.size, self.levels).to(self.frames_seen.device, torch.int64)

    def _log_prob(self, weights: dict[str, Tensor], symbols: Tensor) -> Tensor:
        log_probs = functional_call(self.network, weights, symbols)
        return log_probs.gather(3, symbols[..., None]).double().sum((1, 2, 3))

    def _step(self, symbols: Tensor) -> Step:
        """One RMSProp step on the mean log-probability of a frame's pixels [1, size, size]. It stores nothing."""
        weights: dict[str, Tensor] = dict(self.network.named_parameters())
        gradients, log_prob = grad_and_value(lambda w: self._log_prob(w, symbols)[0])(weights)
        gradient = parameters_to_vector(gradients.values()) / self.size**2
        mean_square = DECAY * self.mean_square + (1 - DECAY) * gradient**2
        velocity = self.momentum * self.velocity + LEARNING_RATE * gradient / (mean_square + EPSILON).sqrt()
        changes = velocity.split([weight.numel() for weight in weights.values()])
        stepped = {name: weight + change.view_as(weight) for (name, weight), change in zip(weights.items(), changes)}
        return Step(log_prob, stepped, mean_square, velocity)

    def _log_prob_and_gain(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        batch = self._symbols(frames)
        before, after = batch.new_empty((2, len(batch)), dtype=torch.float64)
        for i, symbols in enumerate(batch[:, None]):
            trial = self._step(symbols)
            before[i] = trial.log_prob
            after[i] = self._log_prob(trial.weights, symbols)[0]
        return before, after - before
