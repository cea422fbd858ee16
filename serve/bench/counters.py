"""Reads an endpoint's running acceptance counts."""

from collections import Counter
from contextlib import suppress

import httpx
from prometheus_client.parser import text_string_to_metric_families

from drafting.faults import PacelineError
from drafting.totals import Tally, Totals
from serve.client import speculation


async def read_totals(client: httpx.AsyncClient) -> tuple[Totals, bool]:
    """The counts, if the endpoint has any, and whether it is Paceline."""
    with suppress(PacelineError):
        return Totals((await speculation(client)).by_k), True
    with suppress(httpx.HTTPError, ValueError):
        return vllm_totals((await client.get("/metrics")).raise_for_status().text), False
    return Totals(), False


def vllm_totals(metrics: str) -> Totals:
    """From vLLM's Prometheus text. It counts as if every round had a draft at every position."""
    rounds, accepted = 0, Counter[int]()
    for family in text_string_to_metric_families(metrics):
        for sample in family.samples:
            if sample.name == "vllm:spec_decode_num_drafts_total":
                rounds += int(sample.value)
            elif sample.name == "vllm:spec_decode_num_accepted_tokens_per_pos_total":
                accepted[int(sample.labels["position"])] += int(sample.value)
    k = len(accepted)
    return Totals({k: Tally(0, rounds, (rounds,) * k, tuple(accepted[i] for i in range(k)))})
