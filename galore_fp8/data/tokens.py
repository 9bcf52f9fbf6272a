"""From pieces to files of token ids, by any of three kinds of tokenizer.

With `markers`, text that spells a special token gives that token's id. Without, it is ordinary characters.
"""

import abc
import hashlib
import importlib.util
import itertools
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from galore_fp8.data.cache import fingerprint
from galore_fp8.data.pieces import Marked, Piece

EOS = "<|endoftext|>"
_BATCH_CHARS = 1 << 21  # tokenized at once, on all cores
PROBE = " It's 12345  Caf\u00e9s,\n\tcafe\u0301s \ufb01 \u4e2d\u6587 \U0001f40b."


class Tokenizer(abc.ABC):
    vocab_size: int
    eos_token_id: int
    separator: list[int]  # follows every document
    identity: str  # stays the same across library versions
    markers: bool
    backend: Any  # the Rust tokenizer
    chat_template: str | dict[str, str] | None = None  # Some have several, by name.

    @property
    def dtype(self) -> str:
        return "<u2" if self.vocab_size <= 1 << 16 else "<u4"

    def encode(self, pieces: Sequence[Piece]) -> np.ndarray:
        parts = [np.empty(0, self.dtype)]
        separator = np.array(self.separator, self.dtype)
        for piece, ids in zip(pieces, self._encode([piece.text for piece in pieces]), strict=True):
            # Text may spell the start and end tokens that stand between documents anyway.
            opens = self.markers and len(ids) > 0 and ids[0] in self.separator[1:]
            closes = self.markers and len(ids) > 0 and ids[-1] == self.eos_token_id
            parts.append(np.asarray(ids, self.dtype)[int(opens) :])
            if piece.ends_document:
                parts.append(separator[int(closes) :])
        return np.concatenate(parts)

    def write(self, folder: Path, marked: Marked) -> str:
        """Fill train.bin and validation.bin. Returns a hash of their text, the same in every file format."""
        content = hashlib.sha256()
        with (folder / "train.bin").open("wb") as train, (folder / "validation.bin").open("wb") as validation:
            batches: tuple[list[Piece], list[Piece]] = ([], [])

            def flush() -> None:
                for file, batch in zip((train, validation), batches, strict=True):
                    file.write(self.encode(batch).tobytes())
                    batch.clear()

            chars = 0
            for piece, held in marked:
                content.update(piece.text.encode() + bytes([0xFF, held, piece.ends_document]))
                batches[held].append(piece)
                chars += len(piece.text)
                if chars >= _BATCH_CHARS:
                    flush()
                    chars = 0
            flush()
        return content.hexdigest()[:32]

    def _encode(self, texts: list[str]) -> Iterable[Any]:
        return (each.ids for each in self.backend.encode_batch_fast(texts, add_special_tokens=False))

    @abc.abstractmethod
    def for_transformers(self) -> Any: ...

    @abc.abstractmethod
    def save(self, folder: Path) -> None: ...


class BpeTokenizer(Tokenizer):
    """Byte-level BPE, so that any text has an exact encoding."""

    def __init__(self, backend: tokenizers.Tokenizer, markers: bool) -> None:
        self.backend, self.markers = backend, markers
        backend.encode_special_tokens = not markers
        self.settings = {"eos_token": EOS, "clean_up_tokenization_spaces": False}
        self.settings["split_special_tokens"] = not markers
        vocab = backend.get_vocab()
        self.vocab_size, self.eos_token_id = len(vocab), vocab[EOS]
        self.separator = [self.eos_token_id]
        self.identity = fingerprint(vocab)

    @classmethod
    def train(cls, texts: Iterable[str], size: int, markers: bool) -> "BpeTokenizer":
        backend = _byte_level(models.BPE())
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=size, special_tokens=[EOS], initial_alphabet=alphabet, show_progress=False
        )
        backend.train_from_iterator((text.split(EOS) if markers else text for text in texts), trainer)
        return cls(backend, markers)

    @classmethod
    def load(cls, folder: Path, markers: bool) -> "BpeTokenizer":
        return cls(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), markers)

    def for_transformers(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        settings = {"chat_template": self.chat_template, **self.settings}
        return PreTrainedTokenizerFast(tokenizer_object=self.backend, **settings)

    def save(self, folder: Path) -> None:
        config = {"tokenizer_class": "PreTrainedTokenizerFast", **self.settings}
        (folder / "tokenizer.json").write_text(self.backend.to_str(), encoding="utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1))
        if self.chat_template:
            self.for_transformers().save_chat_templates(str(folder), {}, None, save_jinja_files=True)


class ByteTokenizer(BpeTokenizer):
    """BPE with no merges: token i is byte i, and 256 ends a document."""

    def __init__(self, markers: bool) -> None:
        # ByteLevel spells a printable byte as itself, and the others, in order, from U+0100 on.
        alphabet, stand_ins = set(pre_tokenizers.ByteLevel.alphabet()), itertools.count(256)
        vocab = {chr(byte if chr(byte) in alphabet else next(stand_ins)): byte for byte in range(256)}
        backend = _byte_level(models.BPE(vocab, []))
        backend.add_special_tokens([EOS])
        super().__init__(backend, markers)

    def _encode(self, texts: list[str]) -> Iterable[Any]:
        for text in texts:
            if self.markers and EOS in text:  # UTF-8 never uses the byte 255.
                ids = np.frombuffer(text.encode().replace(EOS.encode(), b"\xff"), np.uint8)
                yield np.where(ids == 255, np.uint16(self.eos_token_id), ids)
            else:
                yield np.frombuffer(text.encode(), np.uint8)


class PretrainedTokenizer(Tokenizer):
    def __init__(self, name: str, markers: bool) -> None:
        self.markers = markers
        self.loaded = loaded = _from_pretrained(name)
        self.chat_template = loaded.chat_template
        self.eos_token_id = loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id
        if self.eos_token_id is None:
            raise ValueError(f"tokenizer {name!r} has no end-of-text token to separate documents with")
        self.separator = [self.eos_token_id]
        if loaded.bos_token_id != self.eos_token_id and loaded.encode("a")[:1] == [loaded.bos_token_id]:
            self.separator.append(loaded.bos_token_id)  # its model learned that documents start so
        vocab = loaded.get_vocab()
        special = {index for index, token in loaded.added_tokens_decoder.items() if token.special}
        if len(set(vocab.values()) - special - set(loaded.all_special_ids)) < 2:
            # transformers builds one such from tokenizer_config.json alone, and it drops all text.
            raise ValueError(f"tokenizer {name!r} has only special tokens; is its tokenizer.json missing?")
        self.vocab_size = max(vocab.values()) + 1
        self.backend = None
        if hasattr(loaded, "backend_tokenizer"):  # A copy, which neither truncates nor pads.
            self.backend = tokenizers.Tokenizer.from_str(loaded.backend_tokenizer.to_str())
            self.backend.no_truncation()
            self.backend.no_padding()
            self.backend.encode_special_tokens = not markers
        self.identity = fingerprint(vocab, self.separator, list(self._encode([PROBE])))

    def _encode(self, texts: list[str]) -> Iterable[Any]:
        if self.backend is not None:
            return super()._encode(texts)
        options = {"add_special_tokens": False, "split_special_tokens": not self.markers, "verbose": False}
        return (self.loaded.encode(text, **options) for text in texts)

    def for_transformers(self) -> Any:
        self.loaded.chat_template = self.chat_template
        return self.loaded

    def save(self, folder: Path) -> None:
        self.for_transformers().save_pretrained(folder)


def choose_tokenizer(spec: str, markers: bool = True) -> Tokenizer | int:
    """The tokenizer that `spec` names, or the size of one that is yet to be trained."""
    if spec == "bytes":
        return ByteTokenizer(markers)
    if spec.partition(":")[0] != "bpe":
        return PretrainedTokenizer(spec, markers)
    size = spec.partition(":")[2]
    if not size.isdecimal() or not 257 <= int(size) <= 1 << 22:
        raise ValueError(f"tokenizer {spec!r}: expected bpe:SIZE, with SIZE from 257 to {1 << 22}")
    return int(size)


def read_chat_template(spec: str) -> str | dict[str, str]:
    """That of a Jinja file, or of a tokenizer."""
    file = Path(os.path.expanduser(spec))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    try:
        if file.is_file() or file.suffix in (".jinja", ".jinja2", ".j2"):
            template = file.read_text(encoding="utf-8-sig")
        else:
            template = _from_pretrained(spec).chat_template
    except (OSError, ValueError) as error:
        raise ValueError(
            f"chat_template {spec!r} is no Jinja file or tokenizer that loads: {error}"
        ) from error
    if not template or "messages" not in str(template):
        raise ValueError(f"chat_template {spec!r} holds no chat template")
    return template


def cache_key(choice: Tokenizer | int) -> Any:
    """Stricter than the identity: any change of a tokenizer's rules builds a new cache."""
    if isinstance(choice, PretrainedTokenizer) and choice.backend is not None:
        return fingerprint(choice.identity, json.loads(choice.backend.to_str()))
    return choice if isinstance(choice, int) else choice.identity


def _from_pretrained(name: str) -> Any:
    from transformers import AutoTokenizer

    source = str(Path(name).expanduser()) if name.startswith("~/") else name
    try:
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # it raises its own, the Hub client's and the HTTP library's
        for file in Path(source).glob("*.json"):  # transformers does not say which one is damaged.
            parse = tokenizers.Tokenizer.from_buffer if file.name == "tokenizer.json" else json.loads
            try:
                parse(file.read_bytes())
            except ValueError as damage:
                raise ValueError(f"cannot read {file}: {damage}") from error
        cause = " ".join(str(error).split())
        if "tiktoken" in cause and importlib.util.find_spec("sentencepiece") is None:
            cause += " If it is a SentencePiece model, as Llama 2's is, `pip install sentencepiece` instead."
        raise ValueError(
            f"tokenizer {name!r} is not bytes, bpe:SIZE, or a folder or Hub name that loads: {cause}"
        ) from error


def _byte_level(model: models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend
