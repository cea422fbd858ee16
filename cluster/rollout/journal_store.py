"""Keeps the journal in the cluster, so that any node can take a rollout up."""

import ray
from pydantic import ValidationError

from cluster.ray_internals import job_is_alive, kv_delete, kv_get, kv_put
from cluster.rollout.journal import Journal
from drafting.errors import PacelineError

_KEY = b"rollout"


def read_journal() -> Journal | None:
    """That of an interrupted rollout. One that is still followed is an error."""
    if not (stored := kv_get(_KEY)):
        return None
    try:
        journal = Journal.model_validate_json(stored)
    except ValidationError:
        raise PacelineError("a later Paceline began a rollout here; finish it with that") from None
    if journal.job != this_job() and job_is_alive(journal.job):
        raise PacelineError(f"Ray job {journal.job} is rolling out already; wait for it, or end it")
    return journal


def write_journal(journal: Journal, replaces: Journal | None) -> None:
    stored = journal.model_dump_json().encode()
    existed = kv_put(_KEY, stored, overwrite=bool(replaces))
    if existed and not replaces:
        raise PacelineError("another rollout has just begun; wait for it")


def close_journal(journal: Journal, finished: set[str]) -> None:
    """Entries of applications that another config was rolling out stay."""
    if left := {name: entry for name, entry in journal.apps.items() if name not in finished}:
        write_journal(Journal(job=journal.job, apps=left), journal)
    else:
        kv_delete(_KEY)


def this_job() -> str:
    return str(ray.get_runtime_context().get_job_id())
