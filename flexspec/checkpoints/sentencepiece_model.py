"""A SentencePiece `tokenizer.model` as a pipeline of the tokenizers library."""

import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

_SPACE = "▁"


class SentencePieceModel:
    def __init__(self, file: Path) -> None:
        from google.protobuf.message import DecodeError
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        try:
            self._model = ModelProto.FromString(file.read_bytes())
        except DecodeError:
            self._model = ModelProto()
        # The settings follow the pieces, so a file that is cut between two pieces lacks them.
        if not (self._model.pieces and self._model.HasField("normalizer_spec")):
            raise ValueError(f"{file} is too short, or is not a SentencePiece model")
        self._kinds = ModelProto.SentencePiece
        self._ids = {entry.piece: i for i, entry in enumerate(self._model.pieces)}

    @property
    def named_tokens(self) -> dict[str, str]:
        trainer = self._model.trainer_spec
        return {
            f"{role}_token": getattr(trainer, f"{role}_piece")
            for role in ("bos", "eos", "unk")
            if getattr(trainer, f"{role}_id") >= 0
        }

    @property
    def control_tokens(self) -> list[str]:
        return self._pieces(self._kinds.CONTROL)

    def as_llama_tokenizer(self, prefix_space: bool, legacy: bool) -> tokenizers.Tokenizer:
        """As transformers' LlamaTokenizer, which ignores the settings in the file."""
        # That class merges by id. But LLaMA's runs of spaces have low ids, and must merge last.
        merges = _merges(self._ids, {entry.piece: -entry.score for entry in self._model.pieces})
        pipeline = tokenizers.Tokenizer(
            models.BPE(self._ids, merges, fuse_unk=True, byte_fallback=True)
        )
        self._handle_spaces(pipeline, prefix_space, legacy)
        symbols = self._pieces(self._kinds.USER_DEFINED)
        pipeline.add_tokens([AddedToken(piece, normalized=False) for piece in symbols])
        return pipeline

    def as_trained(self, legacy: bool) -> tokenizers.Tokenizer:
        """As SentencePiece itself, which transformers follows if no class is named."""
        spec = self._model.normalizer_spec
        symbols = sorted(self._pieces(self._kinds.USER_DEFINED), key=len, reverse=True)
        pipeline = tokenizers.Tokenizer(self._trained_model(whole_words=bool(symbols)))
        steps: list[Any] = []
        if spec.precompiled_charsmap:
            steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
        if spec.remove_extra_whitespaces:
            steps.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
        if spec.add_dummy_prefix and legacy:
            # Metaspace would take a leading space for the prefix.
            steps.append(normalizers.Replace(Regex(rf"\A[ {_SPACE}]"), 2 * _SPACE))
        pipeline.normalizer = normalizers.Sequence(steps)
        self._handle_spaces(pipeline, spec.add_dummy_prefix, legacy)
        if symbols:
            apart = pre_tokenizers.Split(Regex("|".join(map(re.escape, symbols))), "isolated")
            pipeline.pre_tokenizer = pre_tokenizers.Sequence([pipeline.pre_tokenizer, apart])
        return pipeline

    def _trained_model(self, whole_words: bool) -> Any:
        trainer = self._model.trainer_spec
        if trainer.model_type == trainer.UNIGRAM:
            scored = [(entry.piece, entry.score) for entry in self._model.pieces]
            return models.Unigram(scored, trainer.unk_id, trainer.byte_fallback)
        costs = {e.piece: -e.score for e in self._model.pieces if e.type == self._kinds.NORMAL}
        return models.BPE(
            self._ids,
            _merges(self._ids, costs),
            unk_token=trainer.unk_piece,
            fuse_unk=True,
            byte_fallback=trainer.byte_fallback,
            ignore_merges=whole_words,
        )

    @staticmethod
    def _handle_spaces(pipeline: tokenizers.Tokenizer, prefix_space: bool, legacy: bool) -> None:
        # The legacy kind also puts a space after each added token.
        scheme = "never" if not prefix_space else "always" if legacy else "first"
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        pipeline.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(prefix_space))])

    def _pieces(self, kind: int) -> list[str]:
        return [entry.piece for entry in self._model.pieces if entry.type == kind]


def _merges(ids: dict[str, int], costs: dict[str, float]) -> list[tuple[str, str]]:
    """Every way to join two of the pieces in `costs` into a third, the cheapest result first."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(costs, key=lambda piece: (costs[piece], ids[piece]))
        for cut in range(1, len(piece))
        if piece[:cut] in costs and piece[cut:] in costs
    ]
