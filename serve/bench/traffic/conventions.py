"""What a record means only in the light of the others in its file."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from serve.bench.traffic.fields import BODIES, PROMPTS
from serve.bench.traffic.records import Record


def counts_milliseconds(first: Iterable[Record]) -> bool:
    """Mooncake's format does. Alibaba's, which adds `chat_id`, counts seconds."""
    records = [record.value for record in first if isinstance(record.value, dict)]
    keys = {key for record in records for key in record}
    whole = all(
        str(record.get("timestamp", 0)).removesuffix(".0").isdecimal() for record in records
    )
    has_text = not keys.isdisjoint((*PROMPTS, *BODIES))
    is_trace = "hash_ids" in keys or (whole and "input_length" in keys and not has_text)
    return is_trace and "timestamp" in keys and "chat_id" not in keys


def with_sessions(records: Iterable[Record]) -> Iterator[Record]:
    """In Alibaba's traces, a turn names only the one before it."""
    firsts: dict[str, str] = {}
    for record in records:
        match record.value:
            case {"chat_id": own, "parent_chat_id": parent, **rest}:
                firsts[str(own)] = firsts.pop(str(parent), str(own))
                yield replace(record, value={"session_id": firsts[str(own)], **rest})
            case _:
                yield record
