"""What a checkpoint says about itself, from its config, tokenizer and tensor headers alone."""

import json
import math
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import errors

from drafting.checks.hub import Repository, UnreachableError
from drafting.errors import PacelineError

__all__ = ["Checkpoint", "UnreachableError", "read_checkpoint", "read_config"]

_MAX_HEADER_BYTES = 100 << 20  # the limit of the safetensors format
_BITS = {"F64": 64, "I64": 64, "F32": 32, "I32": 32, "U32": 32, "F16": 16, "BF16": 16, "F4": 4}
_NESTS = ("text_config", "transformer_layer_config", "dflash_config", "eagle_config", "mtp_config")
_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: dict[str, Any]
    tensors: dict[str, int] | None
    """The bytes that each tensor takes once loaded. None if the weights are not safetensors."""
    vocabulary: dict[str, int] | None
    added_tokens: dict[str, int]
    folder: str | None = None
    """Where its config is on this machine. For one on the hub, that is in the cache."""

    def get(self, *keys: str) -> Any:
        """The first of `keys` that is set, wherever this family of models keeps it."""
        sections = [*(self.config.get(nest) for nest in _NESTS), self.config]
        values = (s.get(key) for key in keys for s in sections if isinstance(s, dict))
        return next((value for value in values if value is not None), None)

    def number(self, *keys: str) -> int | None:
        value = self.get(*keys)
        return value if type(value) is int and value > 0 else None

    def overridden(self, changes: Mapping[str, Any]) -> "Checkpoint":
        """As vLLM applies `hf_overrides`: a nested config is updated, and all else replaced."""
        config = self.config | dict(changes)
        nested = self.config.get("text_config"), changes.get("text_config")
        if isinstance(nested[0], dict) and isinstance(nested[1], dict):
            config["text_config"] = nested[0] | nested[1]
        return replace(self, config=config)

    @property
    def taps(self) -> list[int]:
        """The target's layers that it reads, from 0."""
        # One spelling counts the embedding as layer 0, and the other does not.
        spellings = (
            (("target_layer_ids", "dspark_target_layer_ids"), 0),
            (("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids"), 1),
        )
        for keys, embedding in spellings:
            if isinstance(given := self.get(*keys), list) and given:
                return [layer - embedding for layer in given if type(layer) is int]
        return []

    @property
    def verifier(self) -> dict[str, Any]:
        """What a checkpoint in the format of `speculators` says of its target."""
        match self.config:
            case {"speculators_config": {"verifier": dict(verifier)}}:
                return verifier
        return {}

    @property
    def method(self) -> str:
        """The drafting method that it was trained for. A plain language model is a draft model."""
        kinds = ("architectures", "model_type", "speculators_model_type")
        label = " ".join(str(self.config.get(key)) for key in kinds).lower()
        tensors = self.tensors or ()
        if "dspark" in label or self.get("markov_rank", "dspark_block_size"):
            return "dspark"
        if "dflash" in label or "dflash_config" in self.config:
            return "dflash"
        if "eagle3" in label or "peagle" in label:
            return "eagle3"
        if self.number("block_size") and self.taps:
            return "dflash"
        if self.get("draft_vocab_size", "eagle_aux_hidden_state_layer_ids"):
            return "eagle3"
        if "assistant" in label or "mtp" in label:
            return "mtp"
        if any(name.startswith("midlayer.") or ".0.hidden_norm." in name for name in tensors):
            return "eagle3"
        is_eagle = "eagle" in label and "vision_config" not in self.config  # as in Eagle2.5-VL
        return "eagle" if is_eagle or "fc.weight" in tensors else "draft_model"


def _source(name: str, revision: str | None) -> "_Folder | _Hub":
    try:
        is_folder, is_file = Path(name).is_dir(), Path(name).is_file()
    except (OSError, ValueError):
        raise PacelineError(f"{name!r:.80} cannot be opened; check the name") from None
    if is_file or "://" in name:
        raise UnreachableError(f"{name} is neither a folder nor a repository")
    return _Folder(Path(name)) if is_folder else _Hub(Repository(name, revision))


def _config_only(name: str, source: "_Folder | _Hub") -> Checkpoint:
    config = source.json("config.json")
    if config is None:
        if source.json("params.json") is not None:
            raise UnreachableError(f"{name} is in Mistral's own format")
        raise PacelineError(f"{name} has no config.json; name the model's own folder or repository")
    return Checkpoint(name, config, None, None, {}, str(source.path))


def read_config(name: str, revision: str | None = None) -> Checkpoint:
    """Without its tokenizer and tensors."""
    return _config_only(name, _source(name, revision))


def read_checkpoint(name: str, revision: str | None = None) -> Checkpoint:
    """From a folder or the Hugging Face hub."""
    source = _source(name, revision)
    checkpoint = _config_only(name, source)
    tokenizer = source.json("tokenizer.json") or {}
    try:
        vocabulary = tokenizer.get("model", {}).get("vocab") or source.json("vocab.json")
        if isinstance(vocabulary, list):  # Unigram: [token, score] in order
            vocabulary = {entry[0]: index for index, entry in enumerate(vocabulary)}
        added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens", [])}
    except (AttributeError, LookupError, TypeError):
        raise PacelineError(f"tokenizer.json of {name} is damaged; download it again") from None
    return replace(checkpoint, tensors=source.tensors(), vocabulary=vocabulary, added_tokens=added)


def _loaded_bytes(dtype: str, shape: list[int]) -> int:
    # vLLM loads float32 checkpoints in 16 bits unless told otherwise.
    return math.prod(shape) * (16 if dtype == "F32" else _BITS.get(dtype, 8)) // 8


def _shards(index: dict[str, Any] | None) -> list[str]:
    files = (index or {}).get("weight_map")
    return sorted(set(map(str, files.values()))) if isinstance(files, dict) else []


class _Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def json(self, name: str) -> dict[str, Any] | None:
        path = self.path / name
        try:
            content = json.loads(path.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise PacelineError(f"cannot read {path} ({error}); restore the file") from None
        if not isinstance(content, dict):
            raise PacelineError(f"{path} is not a JSON object; restore the file")
        return content

    def tensors(self) -> dict[str, int] | None:
        files = [self.path / name for name in _shards(self.json(_INDEX))]
        sizes: dict[str, int] = {}
        for path in files or self.path.glob("*.safetensors"):
            try:
                with path.open("rb") as file:
                    (length,) = struct.unpack("<Q", file.read(8))
                    header = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
                header.pop("__metadata__", None)
                sizes |= {key: _loaded_bytes(t["dtype"], t["shape"]) for key, t in header.items()}
            except (OSError, ValueError, struct.error, LookupError, TypeError, AttributeError):
                raise PacelineError(f"{path} is missing or damaged; download it again") from None
        return sizes or None


class _Hub:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self.path: Path | None = None

    def json(self, name: str) -> dict[str, Any] | None:
        model = self._repository.name
        try:
            self.path = self._repository.download(name).parent
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError:
            raise PacelineError(f"{model} is gated; accept its terms and set HF_TOKEN") from None
        except (errors.HfHubHTTPError, errors.HFValidationError):
            raise PacelineError(
                f"{model} is neither a folder here nor a model on the hub; check the name "
                "and revision, and set HF_TOKEN if it is private"
            ) from None
        except UnreachableError:
            if self.path:  # working from the cache, which has no such file
                return None
            raise
        return _Folder(self.path).json(name)

    def tensors(self) -> dict[str, int] | None:
        with suppress(PacelineError):  # only some shards are in the cache
            if self.path and (cached := _Folder(self.path).tensors()):
                return cached
        tensors = self._repository.tensors(_shards(self.json(_INDEX)) or ["model.safetensors"])
        return tensors and {key: _loaded_bytes(t.dtype, t.shape) for key, t in tensors.items()}
