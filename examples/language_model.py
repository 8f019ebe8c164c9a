"""From JSON Lines to a tiny language model, in a run that resumes on another number of ranks.

torchrun --standalone --nproc-per-node 2 examples/language_model.py run/ --steps 20
torchrun --standalone --nproc-per-node 3 examples/language_model.py run/

It needs transformers. It learns from Python's own reference manual, or with --data from your files,
in which each line has a "text".
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

import seqloader

END_OF_TEXT, ROW_LENGTH = 256, 128


def tokenise(rows):
    """A token for each byte. With a tokenizer: `tokenizer([row["text"] for row in rows])`."""
    return {"input_ids": [[*row["text"].encode(), END_OF_TEXT] for row in rows if row["text"]]}


def make_loader(paths, folder):
    """The first rank here indexes and tokenises. The others, and later runs, find that done."""
    texts = seqloader.open_shards(paths, columns=["text"], cache_dir=folder / "shards")
    documents = seqloader.map_to_cache(tokenise, texts, folder / "tokens", dtype="uint16")
    rows = seqloader.pack_sequences(documents, ROW_LENGTH, overflow="split")
    return seqloader.DataLoader(rows, 8, sampler=seqloader.ShardSampler(rows), seed=0)


def write_manual(path):
    paragraphs = (each for text in topics.values() for each in text.split("\n\n"))
    lines = (json.dumps({"text": " ".join(each.split())}) for each in dict.fromkeys(paragraphs))
    path.write_text("\n".join(lines))


def make_model():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = LlamaConfig(vocab_size=END_OF_TEXT + 1, num_attention_heads=4, **sizes)
    return DistributedDataParallel(LlamaForCausalLM(config))


def train(loader, checkpoint, epochs, most_steps):
    model = make_model()
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.005)
    parts = {"model": model, "optimiser": optimiser, "loader": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)

    steps = 0
    while loader.epoch < epochs and steps != most_steps:
        epoch, rows, loss = loader.epoch, torch.tensor(0), torch.nan
        for batch in loader:
            loss = model(**batch).loss
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            rows += len(batch["input_ids"])
            if (steps := steps + 1) == most_steps:
                break
        dist.all_reduce(rows)
        if dist.get_rank() == 0:  # the loader's state is the same on every rank
            draft = checkpoint.with_suffix(".draft")
            torch.save({name: part.state_dict() for name, part in parts.items()}, draft)
            draft.replace(checkpoint)
            done = f"{rows:,} of {len(loader.dataset):,} rows on {dist.get_world_size()} rank(s)"
            print(f"epoch {epoch}: {done}, loss {loss:.2f}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where the tokens and the checkpoint are kept")
    parser.add_argument("--data", help="a path, URL, glob or brace range")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--steps", type=int, help="stop after this many batches")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    dist.init_process_group("gloo")
    try:
        manual = options.folder / "manual.jsonl"
        if dist.get_rank() == 0 and not (options.data or manual.exists()):
            write_manual(manual)
        dist.barrier()
        loader = make_loader(options.data or manual, options.folder)
        train(loader, options.folder / "checkpoint.pt", options.epochs, options.steps)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
