"""Train a small language model with FSDP2, save it, and resume on any number of ranks.

    xlax run --nproc-per-node 2 examples/train_fsdp.py --steps 20 --folder run
    xlax run --nproc-per-node 4 examples/train_fsdp.py --steps 40 --folder run

The model learns to predict the next byte of a text file. A step's batch depends only on the step,
so the losses are the same for every rank count.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

FORMAT_VERSION = 1
BATCH, LENGTH, WIDTH, HEADS, LAYERS = 24, 32, 64, 4, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions.weight
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.head(x)


def my_batch(text, step):
    """This rank's rows of the step's batch."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(text) - LENGTH, (BATCH, 1), generator=generator)
    return text[starts + torch.arange(LENGTH + 1)].chunk(dist.get_world_size())[dist.get_rank()]


def state_of(model, optimizer, step):
    weights, moments = get_state_dict(model, optimizer)
    return {"version": FORMAT_VERSION, "step": step, "model": weights, "optimizer": moments}


def resume(model, optimizer, folder):
    """Returns the number of steps that are done."""
    saved = [path.parent for path in folder.glob("step-*/.metadata")]  # It is written last.
    if not saved:
        return 0
    state = state_of(model, optimizer, 0)
    dcp.load(state, checkpoint_id=max(saved))
    if state["version"] != FORMAT_VERSION:
        raise SystemExit(f"{max(saved)} has version {state['version']}, not {FORMAT_VERSION}.")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return state["step"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("reviews.txt"))
    parser.add_argument("--steps", type=int, default=20, help="the step at which to stop")
    parser.add_argument("--folder", type=Path, default=Path("fsdp-run"), help="for checkpoints")
    args = parser.parse_args()
    text = torch.tensor(list(args.text.read_bytes()))
    if len(text) <= LENGTH:
        parser.error(f"{args.text} must have more than {LENGTH} bytes")

    dist.init_process_group("xlax")
    if BATCH % dist.get_world_size():
        parser.error(f"the number of ranks must divide the batch of {BATCH}")
    mesh = init_device_mesh("xla", (dist.get_world_size(),))
    torch.manual_seed(0)
    model = LanguageModel()
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)  # This also moves the module to the device.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    done = resume(model, optimizer, args.folder)
    for step in range(done + 1, args.steps + 1):
        tokens = my_batch(text, step).to("xla")
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)

    if args.steps > done:
        folder = args.folder / f"step-{args.steps:08}"
        dcp.save(state_of(model, optimizer, args.steps), checkpoint_id=folder)
        if dist.get_rank() == 0:
            print(f"saved {folder}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
