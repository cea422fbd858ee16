"""Resolves a config's hub revisions to commits, so that all its replicas load the same weights."""

import json
import logging
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from drafting.checks.hub import Repository, UnreachableError
from drafting.errors import Fault
from drafting.methods import METHODS
from drafting.spec import is_commit
from serve.config import Config

Warn = Callable[[Fault], None]

logger = logging.getLogger("ray.serve")

REVISION_KEYS = ("revision", "tokenizer_revision", "code_revision")
# A commit is learned by fetching one small file. Mistral's own format has only the second.
_FILES = ("config.json", "params.json", "tokenizer_config.json", "README.md")
_TRUE = ("1", "on", "yes", "true")


def _log(fault: Fault) -> None:
    logger.warning("%s", fault)


def uses_modelscope(env: Mapping[str, str]) -> bool:
    return env.get("VLLM_USE_MODELSCOPE", "").lower() in _TRUE


def with_commits(
    config: Config,
    env_vars: Mapping[str, str] | None = None,
    offline: bool = False,
    warn: Warn = _log,
) -> Config:
    """Folders and commits stay as they are, and cost no look-up. So does a revision that neither
    the hub nor its cache can resolve, with a warning. `env_vars` are the application's, which may
    send its replicas to another hub or cache."""
    env = {**os.environ, **(env_vars or {})}
    if uses_modelscope(env):
        return config
    source = _Hub(env, offline or env.get("HF_HUB_OFFLINE", "").lower() in _TRUE, warn)
    target, drafter = config.target, config.drafter
    own = source.engine_args("target.engine_args", target.model, target.engine_args)
    if drafter and drafter.placement == "separate" and drafter.model:
        args = source.engine_args("drafter.engine_args", drafter.model, drafter.engine_args)
        drafter = drafter.model_copy(update={"engine_args": args})
    elif drafter and METHODS[drafter.method].model != "none":
        args = dict(drafter.speculative_args)
        if not drafter.model and is_commit(own.get("revision")):
            # vLLM would take the target's own MTP weights from the default branch.
            args["revision"] = args.get("revision") or own["revision"]
        args = source.weights("drafter.speculative_args", drafter.model or target.model, args)
        if args.get("use_heterogeneous_vocab") and own != target.engine_args:
            # vLLM looks for the target's tokenizer_revision in the drafter's repository too.
            own["tokenizer_revision"] = _tokenizer_revision(target.engine_args) or "main"
        drafter = drafter.model_copy(update={"speculative_args": args})
    target = target.model_copy(update={"engine_args": own})
    return config.model_copy(update={"target": target, "drafter": drafter})


def revisions_of(config: Config) -> dict[str, Any]:
    """Those that it names, by their keys."""
    sections = {"target.engine_args": config.target.engine_args}
    if drafter := config.drafter:
        sections["drafter.engine_args"] = drafter.engine_args
        sections["drafter.speculative_args"] = drafter.speculative_args
    found = ((f"{s}.{key}", args.get(key)) for s, args in sections.items() for key in REVISION_KEYS)
    return {key: value for key, value in found if value}


def _tokenizer_revision(args: Mapping[str, Any]) -> Any:
    return args.get("tokenizer_revision") or args.get("revision")


def _is_repository(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return not Path(name).exists()


@dataclass(frozen=True)
class _Hub:
    env: Mapping[str, str]
    offline: bool
    warn: Warn

    def engine_args(self, section: str, model: str, given: Mapping[str, Any]) -> dict[str, Any]:
        config_home = str(given.get("hf_config_path") or model)
        if config_home != model and _is_repository(config_home):
            why = "vLLM would look for the model's commit in hf_config_path too"
            self._leave(f"{section}.revision", f"{why}; make that a folder")
            return dict(given)
        args = self.weights(section, model, given)
        tokenizer, wanted = str(given.get("tokenizer") or model), _tokenizer_revision(given)
        if tokenizer == model and not given.get("tokenizer_revision"):
            return args  # vLLM has it follow `revision`
        key = "tokenizer_revision"
        if commit := self._resolve(f"{section}.{key}", tokenizer, wanted)[0]:
            args[key] = commit
        elif args.get("revision") != given.get("revision"):
            args[key] = wanted or "main"  # or it would follow a commit of another repository
        return args

    def weights(self, section: str, model: str, given: Mapping[str, Any]) -> dict[str, Any]:
        args = dict(given)
        commit, config = self._resolve(f"{section}.revision", model, given.get("revision"))
        if section.startswith("target") and "speculators_config" in config:
            why = f"vLLM would look for the commit of {model} in its verifier's repository too"
            self._leave(f"{section}.revision", f"{why}; make it drafter.model")
        elif commit:
            args["revision"] = commit
        # Unless it is given, Transformers has it follow `revision`.
        if (code := given.get("code_revision")) and not is_commit(code):
            key = f"{section}.code_revision"
            config = config or (self._fetch(model, commit)[1] if commit else {})
            elsewhere = re.search(r'"([\w.-]+/[\w.-]+)--', json.dumps(config.get("auto_map")))
            home = elsewhere[1] if elsewhere else model
            args["code_revision"] = self._resolve(key, home, code)[0] or code
        return args

    def _resolve(self, key: str, name: str, revision: Any) -> tuple[str | None, dict[str, Any]]:
        """The commit, and the config.json there if it was fetched."""
        if not _is_repository(name):
            return None, {}
        if is_commit(revision):
            return revision, {}
        commit, config = self._fetch(name, str(revision or "main"))
        if not commit:
            where = "is not in the cache" if self.offline else "is neither on the hub nor cached"
            cure = "set it to a commit, or let this machine reach the model (HF_TOKEN, if private)"
            self._leave(key, f"{revision or 'main'} of {name} {where}; {cure}")
        return commit, config

    def _fetch(self, name: str, revision: str) -> tuple[str | None, dict[str, Any]]:
        home = self.env.get("HF_HOME")
        cache = self.env.get("HF_HUB_CACHE") or (home and os.path.join(home, "hub"))
        endpoint, token = self.env.get("HF_ENDPOINT"), self.env.get("HF_TOKEN")
        repository = Repository(name, revision, endpoint, token, cache or None, self.offline)
        for file in _FILES:
            try:
                found = repository.download(file)
                config = json.loads(found.read_bytes()) if file == _FILES[0] else {}
            except (errors.RemoteEntryNotFoundError, UnreachableError):
                continue  # the cache may have another
            except (OSError, ValueError):
                break
            return found.parent.name, config if isinstance(config, dict) else {}
        return None, {}

    def _leave(self, key: str, why: str) -> None:
        risk = "replicas may load different weights, and a rollback not restore them"
        self.warn(Fault(key, f"is not resolved to a commit, so {risk}: {why}", "warning"))
