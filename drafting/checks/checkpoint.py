"""What a checkpoint says about itself, from its config, tokenizer and tensor headers alone."""

import json
import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import huggingface_hub as hub
from huggingface_hub import errors

from drafting.errors import PacelineError

_MAX_HEADER_BYTES = 100 << 20  # the limit of the safetensors format
_BITS = {"F64": 64, "I64": 64, "F32": 32, "I32": 32, "U32": 32, "F16": 16, "BF16": 16, "F4": 4}


class UnreachableError(Exception):
    """The checkpoint may be fine, but its files cannot be had from here."""


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: dict[str, Any]
    tensors: dict[str, int] | None
    """The bytes that each tensor takes once loaded. None if the weights are not safetensors."""
    vocabulary: dict[str, int] | None
    added_tokens: dict[str, int]

    def get(self, *keys: str) -> Any:
        """The first of `keys` that is set, wherever this family of models keeps it."""
        nests = ("text_config", "transformer_layer_config", "dflash_config", "eagle_config")
        sections = [*(self.config.get(nest) for nest in nests), self.config]
        values = (s.get(key) for key in keys for s in sections if isinstance(s, dict))
        return next((value for value in values if value is not None), None)

    def number(self, *keys: str) -> int | None:
        value = self.get(*keys)
        return value if type(value) is int and value > 0 else None

    @property
    def method(self) -> str:
        """The drafting method that it was trained for. A plain language model is a draft model."""
        kinds = ("architectures", "model_type", "speculators_model_type")
        label = " ".join(str(self.config.get(key)) for key in kinds).lower()
        if "dspark" in label or self.get("markov_rank", "dspark_block_size"):
            return "dspark"
        if "dflash" in label or "dflash_config" in self.config:
            return "dflash"
        if "eagle3" in label or "peagle" in label or self.get("draft_vocab_size"):
            return "eagle3"
        if "assistant" in label or "mtp" in label:
            return "mtp"
        if any(name.startswith("midlayer.") for name in self.tensors or ()):
            return "eagle3"
        return "eagle" if "eagle" in label or "fc.weight" in (self.tensors or ()) else "draft_model"


def read_checkpoint(name: str, revision: str | None = None) -> Checkpoint:
    """From a folder or the Hugging Face hub."""
    source = _Folder(Path(name)) if Path(name).is_dir() else _Hub(name, revision)
    config = source.json("config.json")
    if config is None:
        if source.json("params.json") is not None:
            raise UnreachableError(f"{name} is in Mistral's own format")
        raise PacelineError(f"{name} has no config.json; name the model's own folder or repository")
    tokenizer = source.json("tokenizer.json") or {}
    try:
        vocabulary = tokenizer.get("model", {}).get("vocab") or source.json("vocab.json")
        if isinstance(vocabulary, list):  # Unigram: [token, score] in order
            vocabulary = {entry[0]: index for index, entry in enumerate(vocabulary)}
        added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens", [])}
    except (AttributeError, LookupError, TypeError):
        raise PacelineError(f"tokenizer.json of {name} is damaged; download it again") from None
    return Checkpoint(name, config, source.tensors(), vocabulary, added)


def _loaded_bytes(dtype: str, shape: list[int]) -> int:
    # vLLM loads float32 checkpoints in 16 bits unless told otherwise.
    return math.prod(shape) * (16 if dtype == "F32" else _BITS.get(dtype, 8)) // 8


class _Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def json(self, name: str) -> dict[str, Any] | None:
        path = self._path / name
        if not path.exists():
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise PacelineError(f"cannot read {path} ({error}); restore the file") from None
        if not isinstance(content, dict):
            raise PacelineError(f"{path} is not a JSON object; restore the file")
        return content

    def tensors(self) -> dict[str, int] | None:
        index = (self.json("model.safetensors.index.json") or {}).get("weight_map")
        files = (
            {self._path / n for n in index.values()} if index else self._path.glob("*.safetensors")
        )
        sizes: dict[str, int] = {}
        for path in files:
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
    def __init__(self, name: str, revision: str | None) -> None:
        if "://" in name or Path(name).is_file():
            raise UnreachableError(f"{name} is neither a folder nor a repository")
        self._name, self._revision = name, revision
        self._snapshot: Path | None = None

    def json(self, name: str) -> dict[str, Any] | None:
        try:
            path = Path(hub.hf_hub_download(self._name, name, revision=self._revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError:
            raise PacelineError(
                f"{self._name} is gated; accept its terms and set HF_TOKEN"
            ) from None
        except (
            errors.RepositoryNotFoundError,
            errors.RevisionNotFoundError,
            errors.HFValidationError,
        ):
            raise PacelineError(
                f"{self._name} is neither a folder here nor a model on the hub; check the name "
                "and revision, and set HF_TOKEN if it is private"
            ) from None
        except (OSError, httpx.HTTPError, errors.HfHubHTTPError):
            if self._snapshot:  # working from the cache, which has no such file
                return None
            raise UnreachableError(f"the hub does not give {self._name} to this machine") from None
        self._snapshot = path.parent
        return _Folder(path.parent).json(name)

    def tensors(self) -> dict[str, int] | None:
        try:
            if self._snapshot and (cached := _Folder(self._snapshot).tensors()):
                return cached
        except PacelineError:
            pass  # only some shards are in the cache
        try:
            files = hub.get_safetensors_metadata(self._name, revision=self._revision).files_metadata
        except Exception:  # the hub's client raises errors of several HTTP libraries
            return None
        tensors = (item for file in files.values() for item in file.tensors.items())
        return {key: _loaded_bytes(tensor.dtype, tensor.shape) for key, tensor in tensors}
