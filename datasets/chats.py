"""Chats in JSON Lines, tokenised by a Hugging Face tokenizer and packed into blocks of one length.

    python datasets/chats.py [chats.jsonl [tokenizer]]
    torchrun --nproc-per-node 2 datasets/chats.py [chats.jsonl [tokenizer]]

A line looks like {"messages": [{"role": "user", "content": "Hello"}, ...]}. The tokenizer is a name
on the Hub or a folder. Without one, a small one is trained. Without a file, chats are made up.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from _training import Bigram, example_file, job, train
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from partition import FoldLoader, PreloadedDataset, Table

LENGTH = 32
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ eos_token }}"


def small_tokenizer(chats: Table) -> Any:
    """Train on the file's first chats, and not on the fold, so that all ranks get the same."""
    first = chats.take(range(min(len(chats), 1000)))["messages"]
    texts = (f"{turn['role']}: {turn['content']}" for chat in first for turn in chat)
    model = ByteLevelBPETokenizer()
    model.train_from_iterator(texts, vocab_size=512, show_progress=False, special_tokens=["<end>"])
    return PreTrainedTokenizerFast(tokenizer_object=model, eos_token="<end>")


def main(path: Path, name: str | None) -> None:
    chats = Table(path, raw=True)  # messages stay lists of dicts
    tokenizer = AutoTokenizer.from_pretrained(name) if name else small_tokenizer(chats)
    tokenizer.chat_template = tokenizer.chat_template or PLAIN

    def pack(rows: pd.DataFrame) -> dict[str, Any]:
        """Join a run of chats and cut it into blocks. Less than one block is left over."""
        encoded = tokenizer.apply_chat_template(rows["messages"].tolist(), return_dict=True)
        ids = np.concatenate(encoded["input_ids"], dtype=np.int32)
        return {"ids": ids[: len(ids) // LENGTH * LENGTH].reshape(-1, LENGTH)}

    def shift(batch: dict[str, Any]) -> tuple[Any, Any]:
        return batch["ids"][:, :-1], batch["ids"][:, 1:].long()

    blocks = PreloadedDataset(chats, pack, batched=True, flatten=True)
    train(Bigram(len(tokenizer)), FoldLoader(blocks, 16, shuffle=True, batch_transform=shift))


def make_up(path: Path) -> None:
    with path.open("w") as file:
        for row in range(200):
            question = {"role": "user", "content": f"Which number comes after {row % 9}?"}
            answer = {"role": "assistant", "content": f"That would be {row % 9 + 1}."}
            print(json.dumps({"messages": [question, answer] * (1 + row % 3)}), file=file)


if __name__ == "__main__":
    with job(), example_file(sys.argv, "chats.jsonl", make_up) as path:
        main(path, sys.argv[2] if len(sys.argv) > 2 else None)
