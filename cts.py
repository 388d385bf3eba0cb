"""A Context Tree Switching (CTS) density model of grey frames, and its pseudo-counts (StaTeS-SQL thesis, Chapter 5).

A frame is shrunk to `size` × `size` pixels of `levels` symbols. Each pixel has its own context tree, whose path is
chosen by the symbols to its left, above, above-left and above-right. Every node holds counts c of the symbols that it
has seen, and a weight w for staying with its own estimate rather than switching to its child's (Veness et al., 2012;
Bellemare et al., 2016). For a pixel whose symbol is x, after t frames, each node on its path has:

    estimate    e = (c[x] + 1/levels)/(Σc + 1)
    mix         p = w·e + (1 − w)·p_child          a leaf predicts its own e
    switch      w ← α + (1 − 2α)·w·e/p             on an update, with α = 1/(t + 2) and c[x] += 1

A frame's probability ρ is the product of its pixels' p at the root. With ρ′ as it would be after one update on that
frame, and the prediction gain PG = log ρ′ − log ρ, the model has in effect seen the frame this often (5.1):

    count       n = (1 − ρ′)/(exp(PG) − 1)

The agents call `update` and `pseudo_count`. Needs torch alone.
"""

from collections.abc import Sequence
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DEPTH = 4  # neighbours in a context; a path has DEPTH inner nodes and a leaf


class CTS(nn.Module):
    """Every method takes grey uint8 frames [B, H, W] of any size. Queries return float64, and change nothing.

    The tables take 305 MB at the defaults and grow as size² · levels⁵ (see `table_bytes`). They count up to 2³¹ − 1
    frames. For RGB frames [B, H, W, 3], pass `frames.float().mean(-1).byte()`.
    """

    counts: Tensor  # [symbol, node, pixel]. With pixels last, a plain background reads contiguous memory.
    totals: Tensor  # [node, pixel]: counts, summed over the symbols
    stay: Tensor  # [inner node, pixel]: w. All three are kept flat.
    frames_seen: Tensor

    def __init__(self, size: int = 42, levels: int = 8) -> None:
        super().__init__()
        if size < 1 or not 2 <= levels <= 256:
            raise ValueError(f"CTS needs size ≥ 1 and 2 to 256 levels, not size={size} and levels={levels}")
        self.size, self.levels, self.has_seen_grey = size, levels, False
        inner, nodes = _count_nodes(size, levels)
        self.register_buffer("counts", torch.zeros(levels * nodes, dtype=torch.int32))
        self.register_buffer("totals", torch.zeros(nodes, dtype=torch.int32))
        self.register_buffer("stay", torch.full((inner,), 0.5, dtype=torch.float64))
        self.register_buffer("frames_seen", torch.zeros((), dtype=torch.int64))

    @torch.inference_mode()
    def update(self, frames: Tensor) -> None:
        """Learn from the frames in order. Pixels never share a node, so each frame is one vector step."""
        nodes, cells = self._paths(frames)
        estimates = self._estimate(_tally(self.counts, cells), _tally(self.totals, nodes))  # this also does c[x] += 1
        t = self.frames_seen + torch.arange(len(frames), dtype=torch.float64, device=nodes.device)
        alphas = 1 / (t + 2)
        w, p = estimates.new_empty(2, DEPTH, self.size**2)  # each frame fills these anew
        w_rows, p_rows, flat_w = w.unbind(), p.unbind(), w.view(-1)  # once, as a view costs as much as a step below
        inner_nodes = nodes[:, :DEPTH].flatten(1).long()  # or scatter_ converts them, frame by frame
        for inner, e, alpha, keep in zip(inner_nodes, estimates, alphas, 1 - 2 * alphas):
            torch.index_select(self.stay, 0, inner, out=flat_w)  # read the paths' w...
            _mix(e.unbind(), w_rows, out=p_rows)
            _switch(w, e, p, alpha, keep)
            self.stay.scatter_(0, inner, flat_w)  # ...and write them back
        self.frames_seen += len(frames)

    def pseudo_count(self, frames: Tensor) -> Tensor:
        """n [B]: how often the model has in effect seen each frame. It is at most the number of frames seen."""
        log_prob, gain = self._query(frames).sum(2)
        return count_from_gain(log_prob, gain, limit=self.frames_seen.double())

    def log_prob(self, frames: Tensor) -> Tensor:
        """log ρ [B]."""
        return self._query(frames)[0].sum(1)

    def prediction_gain(self, frames: Tensor) -> Tensor:
        """PG [B] (5.2). Each frame's ρ′ is after an update on that frame alone."""
        return self._query(frames)[1].sum(1)

    def pixel_gains(self, frames: Tensor) -> Tensor:
        """[B, size, size]: each pixel's term in PG."""
        return self._query(frames)[1].unflatten(1, (self.size, self.size))

    def symbols(self, frames: Tensor) -> Tensor:
        """[B, size, size]: what the model sees of the frames."""
        symbols = quantise(frames, self.size, self.levels)
        if not self.has_seen_grey and len(frames):  # only at first, as it makes a GPU wait
            brightest = int(frames.max())
            if brightest == 1 and self.levels < 256:
                raise ValueError("frames must run from 0 to 255, and these hold only 0 and 1. See ChannelCTS")
            self.has_seen_grey = brightest > 0
        return symbols

    def extra_repr(self) -> str:
        return f"size={self.size}, levels={self.levels}"

    @staticmethod
    def table_bytes(size: int, levels: int) -> int:
        """The memory that CTS(size, levels) takes."""
        inner, nodes = _count_nodes(size, levels)
        return 4 * (levels + 1) * nodes + 8 * inner

    def _paths(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Indices [B, DEPTH + 1, pixels] from the root down: of the nodes, and of their counts of the symbol."""
        index_type = torch.int32 if len(self.counts) < 2**31 else torch.int64
        symbols = self.symbols(frames).to(self.counts.device, index_type)
        padded = F.pad(symbols, (1, 1, 1, 0)) + 1  # outside the frame the symbol is 0; the 1 is for `child` below
        context = padded[:, 1:, :-2], padded[:, :-1, 1:-1], padded[:, :-1, :-2], padded[:, :-1, 2:]  # ←, ↑, ↖, ↗
        path = [torch.zeros_like(symbols)]
        for neighbour in context:
            path.append(neighbour.add(path[-1], alpha=self.levels))  # child = levels·node + 1 + symbol
        pixel = torch.arange(self.size**2, dtype=index_type, device=symbols.device)
        nodes = pixel.add(torch.stack(path, 1).flatten(2), alpha=len(pixel))
        return nodes, nodes + symbols.flatten(1)[:, None] * len(self.totals)

    def _query(self, frames: Tensor) -> Tensor:
        """[2, B, pixels]: each pixel's term in log ρ and in PG."""
        nodes, cells = (index.transpose(0, 1) for index in self._paths(frames))
        if not (cells.is_cpu and len(frames)):
            return self._predict(nodes, cells)
        # Most pixels take the same path as in the first frame, so compute only the rest. A GPU would have to wait.
        distinct = cells[DEPTH] != cells[DEPTH, 0]
        distinct[0] = True
        frame, pixel = distinct.nonzero(as_tuple=True)
        predicted = self._predict(nodes[:, frame, pixel], cells[:, frame, pixel])
        terms = predicted[:, None, : self.size**2].repeat(1, len(frames), 1)
        terms[:, frame, pixel] = predicted
        return terms

    def _predict(self, nodes: Tensor, cells: Tensor) -> Tensor:
        """[DEPTH + 1, ...] → [2, ...], as `_query`: predict, update a copy of the paths, and predict again."""
        count, total = _read(self.counts, cells), _read(self.totals, nodes)
        w = _read(self.stay, nodes[:DEPTH])
        e, p = self._estimate(count, total), torch.empty_like(w)
        _mix(e.unbind(), w.unbind(), out=p.unbind())

        alpha = 1 / (self.frames_seen.double() + 2)
        _switch(w, e, p, alpha, keep=1 - 2 * alpha)
        e_after, p_after = self._estimate(count + 1, total + 1), torch.empty_like(w)
        _mix(e_after.unbind(), w.unbind(), out=p_after.unbind())
        return torch.stack([p[0], p_after[0] / p[0]]).log()

    def _estimate(self, count: Tensor, total: Tensor) -> Tensor:
        """A node's own estimate e = (c[x] + 1/levels)/(Σc + 1)."""
        return count.double().add_(1 / self.levels).div_(total.double().add_(1))


class ChannelCTS(CTS):
    """For binary images [B, size, size, levels − 1], such as MinAtar's. A pixel's symbol is its last lit channel."""

    def symbols(self, frames: Tensor) -> Tensor:
        return (frames * torch.arange(1, self.levels, device=frames.device)).amax(3)


def _mix(e: Sequence[Tensor], w: Sequence[Tensor], out: Sequence[Tensor]) -> None:
    """The inner nodes' predictions p = w·e + (1 − w)·p_child, where a leaf predicts its own e."""
    child = e[DEPTH]
    for depth in reversed(range(DEPTH)):
        child = torch.lerp(child, e[depth], w[depth], out=out[depth])


def _switch(w: Tensor, e: Tensor, p: Tensor, alpha: Tensor, keep: Tensor) -> None:
    """w ← α + keep·w·e/p, with keep = 1 − 2α: the posterior, kept off 0 and 1 so that a node can still switch."""
    torch.addcmul(alpha, w.mul_(e[:DEPTH]).div_(p), keep, out=w)


def count_from_gain(log_prob: Tensor, gain: Tensor, limit: Tensor) -> Tensor:
    """Equation 5.1, as n = (1 − ρ′)/(exp(PG) − 1). It is at most `limit`, and is `limit` where nothing is gained."""
    count = -torch.expm1(log_prob + gain) / torch.expm1(gain)
    return torch.where(gain > 0, count.clamp(min=0).minimum(limit), limit)


def quantise(frames: Tensor, size: int, levels: int) -> Tensor:
    """uint8 [B, H, W] → int32 [B, size, size]: floor(area mean · levels / 256), with no rounding on the way."""
    if not isinstance(frames, Tensor) or frames.dtype != torch.uint8:  # floats in [0, 1] would all look black
        raise TypeError(f"frames must be a uint8 tensor, not {type(frames).__name__} {getattr(frames, 'dtype', '')}")
    if frames.ndim != 3 or 0 in frames.shape[1:]:
        raise ValueError(f"frames must be grey, with the shape [batch, height, width], not {list(frames.shape)}")

    _, height, width = frames.shape  # below, adding a half keeps each division off a boundary
    if height == width and height % size == 0:  # the agents' case, and much faster this way
        side = height // size
        rows = reduce(torch.add, frames.int().unflatten(1, (size, side)).unbind(2))
        sums = reduce(torch.add, rows.unflatten(2, (size, side)).unbind(3))
        return sums.double().mul_(levels).add_(0.5).div_(256 * side**2).int()

    def overlaps(length: int) -> Tensor:  # [size, length]: how much of each old pixel lies in each new one, times size
        new = torch.arange(size, device=frames.device)[:, None] * length
        old = torch.arange(length, device=frames.device) * size
        return (torch.minimum(new + length, old + size) - torch.maximum(new, old)).clamp(min=0).double()

    sums = overlaps(height) @ (frames.double() @ overlaps(width).T)  # whole numbers: mean · height · width
    return ((sums * levels + 0.5) / (256 * height * width)).int()


def _tally(table: Tensor, index: Tensor) -> Tensor:
    """Add 1 at each frame's indices in turn, and return the values that each frame found there."""
    found, ones = table.new_empty(index.shape), table.new_ones(index.shape[1:].numel())
    for frame_index, frame_found in zip(index.flatten(1), found.flatten(1)):
        torch.index_select(table, 0, frame_index, out=frame_found)
        table.index_add_(0, frame_index, ones)
    return found


def _read(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index.flatten()).view(index.shape)


def _count_nodes(size: int, levels: int) -> tuple[int, int]:
    """The inner nodes, and all nodes, of all the pixels' trees."""
    inner = sum(levels**depth for depth in range(DEPTH))
    return size * size * inner, size * size * (inner + levels**DEPTH)
