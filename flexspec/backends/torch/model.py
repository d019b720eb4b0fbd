"""The seam on a transformers model: one cache per slot, and a tree as an attention mask."""

import inspect
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from ..seam import Integers, Model, Scores, Work


class TorchModel(Model):
    def __init__(self, name: str, network: Any, max_length: int, slots: int) -> None:
        super().__init__(name, network.config.vocab_size, max_length, slots)
        self._network = network
        self._caches: list[Any] = [DynamicCache() for _ in range(slots)]
        # transformers renamed this argument in the course of version 5.
        renamed = "cache" in inspect.signature(network.forward).parameters
        self._cache_argument = "cache" if renamed else "past_key_values"

    @torch.inference_mode()
    def _forward(self, works: list[Work], top_k: int, logits: bool) -> list[Scores]:
        return [_scores(self._logits(work), top_k, logits) for work in works]

    def _logits(self, work: Work) -> torch.Tensor:
        output = self._network(
            input_ids=self._indices(work.tokens)[None],
            position_ids=self._indices(work.positions)[None],
            attention_mask=None if work.state.is_chain else self._tree_mask(work),
            use_cache=True,
            logits_to_keep=self._indices(work.rows),
            **{self._cache_argument: self._caches[work.slot]},
        )
        logits: torch.Tensor = output.logits[0].float()
        return logits

    def _tree_mask(self, work: Work) -> torch.Tensor:
        parents, committed = work.state.parents, work.state.committed
        sees = np.eye(len(parents), dtype=bool)
        for node, parent in enumerate(parents.tolist()):
            if parent >= 0:
                sees[node] |= sees[parent]
        dtype, device = self._network.dtype, self._network.device
        mask = torch.zeros(len(work.tokens), committed + len(parents), dtype=dtype, device=device)
        hidden = torch.from_numpy(~sees[work.resident :]).to(device)
        mask[:, committed:].masked_fill_(hidden, torch.finfo(dtype).min)
        return mask[None, None]

    @torch.inference_mode()
    def _compact(self, slot: int, committed: int, path: Integers) -> None:
        length = committed + len(path)
        if not length:
            self._caches[slot] = DynamicCache()
            return
        in_place = not len(path) or path[-1] == len(path) - 1
        cells = None if in_place else self._indices(path) + committed
        for layer in self._caches[slot].layers:
            if cells is not None:
                layer.keys[:, :, committed:length] = layer.keys[:, :, cells]
                layer.values[:, :, committed:length] = layer.values[:, :, cells]
            layer.keys, layer.values = layer.keys[:, :, :length], layer.values[:, :, :length]

    def _indices(self, values: Integers) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._network.device)


def _scores(logits: torch.Tensor, top_k: int, whole_rows: bool) -> Scores:
    # argmax breaks ties as plain decoding does; topk promises nothing.
    ids = logits.argmax(-1, keepdim=True) if top_k == 1 else logits.topk(top_k).indices
    logprobs = logits.gather(-1, ids) - logits.logsumexp(-1, keepdim=True)
    return Scores(
        ids.int().cpu().numpy(),
        logprobs.cpu().numpy(),
        logits.cpu().numpy() if whole_rows else None,
    )
