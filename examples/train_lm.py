"""A small byte-level transformer, trained with DDP on the source of Python's standard library.

This is an ordinary torchrun script with no launchpad code. It saves a checkpoint every few steps,
and resumes from that checkpoint if it exists.
"""

import argparse
import hashlib
import os
import sysconfig
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

VOCABULARY_SIZE = 256


class LanguageModel(nn.Module):
    def __init__(self, width: int, layers: int, context: int) -> None:
        super().__init__()
        self.symbols = nn.Embedding(VOCABULARY_SIZE, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY_SIZE))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        length = text.shape[1]
        causal_mask = torch.full((length, length), float("-inf"), device=text.device).triu(1)
        hidden = self.symbols(text) + self.positions.weight[:length]
        for block in self.blocks:
            hidden = block(hidden, causal_mask)
        return self.head(hidden)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save-every", type=int, default=25)
    parser.add_argument("--log-every", type=int, default=10)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("out"))
    return parser.parse_args()


def load_text() -> torch.Tensor:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = bytearray(b"".join(file.read_bytes() for file in files))
    return torch.frombuffer(text, dtype=torch.uint8)


def sample_batch(step: int, text: torch.Tensor, args: argparse.Namespace) -> torch.Tensor:
    """Return a batch determined by the step and the rank, so a resumed run gets the same data."""
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    starts = torch.randint(len(text) - args.context - 1, (args.batch, 1), generator=generator)
    return text[starts + torch.arange(args.context + 1)].long()


def compute_loss(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def hash_weights(model: nn.Module) -> str:
    weights = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    return hashlib.sha256(bytes(weights.cpu().view(torch.uint8).tolist())).hexdigest()[:16]


def main() -> None:
    args = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    is_rank_zero = dist.get_rank() == 0

    torch.manual_seed(0)
    text = load_text()
    model = LanguageModel(args.width, args.layers, args.context).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    checkpoint, resumed_step = args.out / "checkpoint.pt", 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location="cpu")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        resumed_step = state["step"]
        if is_rank_zero:
            print(f"resumed at step {resumed_step} from {checkpoint}")
    ddp_model = DistributedDataParallel(model)
    # DDP reorders its buckets after the first backward pass, which changes the rounding of sums.
    # Running that pass here makes a resumed run match an uninterrupted one bit for bit.
    compute_loss(ddp_model, sample_batch(0, text, args)[:1, :2].to(device)).backward()

    for step in range(resumed_step + 1, args.steps + 1):
        optimizer.zero_grad()
        loss = compute_loss(ddp_model, sample_batch(step, text, args).to(device))
        loss.backward()
        optimizer.step()
        if is_rank_zero and step % args.log_every == 0:
            print(f"step {step}: loss {loss.item():.3f}")
        if is_rank_zero and (step % args.save_every == 0 or step == args.steps):
            args.out.mkdir(parents=True, exist_ok=True)
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, checkpoint)

    if is_rank_zero:
        print(f"done, with weights {hash_weights(model)}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
