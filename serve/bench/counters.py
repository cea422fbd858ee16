"""Reads an endpoint's running acceptance counts."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import httpx
from prometheus_client.parser import text_string_to_metric_families

from drafting.counts import Tally, Totals
from drafting.errors import PacelineError
from serve.http.client import speculation


@dataclass(frozen=True)
class Counters:
    totals: Totals
    is_paceline: bool = False
    drafter_rounds: int = 0
    drafter_hits: int = 0


async def read_counters(client: httpx.AsyncClient) -> Counters:
    with suppress(PacelineError):
        status = await speculation(client)
        rounds, hits = (sum(getattr(d, n) for d in status.drafters) for n in ("rounds", "hits"))
        copied = {name: n for name, n in status.by_source.items() if name != "drafter"}
        return Counters(Totals(status.by_k, copied), True, rounds, hits)
    with suppress(httpx.HTTPError, ValueError):
        return Counters(vllm_totals((await client.get("/metrics")).raise_for_status().text))
    return Counters(Totals())


def vllm_totals(metrics: str) -> Totals:
    """From vLLM's Prometheus text. It counts as if every round had a draft at every position."""
    rounds, accepted, applications = 0, Counter[int](), set()
    for family in text_string_to_metric_families(metrics):
        for sample in family.samples:
            applications.add(sample.labels.get("application"))
            if sample.name == "vllm:spec_decode_num_drafts_total":
                rounds += int(sample.value)
            elif sample.name == "vllm:spec_decode_num_accepted_tokens_per_pos_total":
                accepted[int(sample.labels["position"])] += int(sample.value)
    if len(applications - {None}) > 1:  # a gateway's, of models that were not measured too
        return Totals()
    k = len(accepted)
    return Totals({k: Tally(0, rounds, (rounds,) * k, tuple(accepted[i] for i in range(k)))})
