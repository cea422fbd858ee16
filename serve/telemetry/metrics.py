"""One replica's metrics, beside vLLM's own in the process's registry."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from serve.deployments.control_loop import ControlLoop
from serve.http.tenants import Tenants
from serve.http.traffic import Account, Traffic


def _family(
    name: str, meaning: str, values: Mapping[str, float] | float, label: str = ""
) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"paceline_{name}", meaning, labels=[label] if label else [])
    for key, value in values.items() if isinstance(values, Mapping) else [("", values)]:
        family.add_metric([key] if label else [], value)
    return family


def _by_position(values: list[float] | tuple[int, ...]) -> dict[str, float]:
    return {str(position): value for position, value in enumerate(values, 1)}


class ReplicaMetrics(Collector):
    def __init__(
        self, loop: ControlLoop, traffic: Traffic, ailment: Callable[[], str | None]
    ) -> None:
        self._loop, self._traffic, self._ailment = loop, traffic, ailment

    def collect(self) -> Iterator[Metric]:
        state, traffic = self._loop.state, self._traffic
        totals, outlook = state.totals, state.outlook
        overall = totals.overall
        yield _family("k", "The K of most recent steps.", state.k)
        steps = {str(k): tally.steps for k, tally in totals.by_k.items()}
        yield _family("steps_total", "Steps that decoded.", steps, "k")
        for name, counts in (("drafted", overall.drafted), ("accepted", overall.accepted)):
            meaning = f"Tokens {name} at each position."
            yield _family(f"{name}_tokens_total", meaning, _by_position(counts), "position")
        for name in ("drafted", "accepted"):
            tokens = {s: getattr(n, f"{name}_tokens") for s, n in totals.by_source.items()}
            yield _family(f"source_{name}_tokens_total", f"Tokens {name}.", tokens, "source")
        rejected = sum(overall.drafted) - sum(overall.accepted)
        yield _family("rejected_tokens_total", "Drafts that the target rejected.", rejected)
        shares = _by_position(overall.acceptance_by_position)
        yield _family("acceptance", "Share of drafts that got this far.", shares, "position")
        length = overall.mean_accepted_length
        yield _family("mean_accepted_length", "Tokens from one drafted round.", length)
        if outlook.gain is not None and outlook.gain_interval:
            low, high = outlook.gain_interval
            yield _family("estimated_gain", "Measured speed over that at K=0.", outlook.gain)
            yield _family("estimated_gain_low", "The low end of its 95% interval.", low)
            yield _family("estimated_gain_high", "The high end of its 95% interval.", high)
        yield _family("acceptance_collapsed", "1 while the tuner says so.", outlook.collapsed)
        yield _family("drafter_wait_seconds_total", "Waits for separate drafters.", state.waited)
        yield _family("drafter_stalls_total", "Drafters given up on as late.", state.stalls)
        tuner_up = state.connected and not outlook.failing
        yield _family("tuner_up", "1 while the Autotuner answers and does not fail.", tuner_up)
        yield _family("engine_up", "1 while requests would be served.", not self._ailment())
        yield _family(
            "engine_busy_seconds", "Age of the current step.", self._loop.unanswered_seconds
        )
        failed = "When an engine of this release last died or froze."
        yield _family("last_engine_failure_timestamp_seconds", failed, outlook.failed_at)
        yield _family("requests_in_flight", "Requests running or queued.", traffic.in_flight)
        yield _family("request_limit", "The most requests in flight.", traffic.max_requests)
        yield _family("refused_requests_total", "Requests refused.", traffic.refused, "reason")


class TenantMetrics(Collector):
    """A tenant's series start at 0, so that a rate includes its first requests."""

    def __init__(self, tenants: Tenants, traffic: Traffic) -> None:
        self._tenants, self._traffic = tenants, traffic

    def collect(self) -> Iterator[Metric]:
        sound = not self._tenants.problem
        yield _family("keys_file_ok", "0 while the last good keys stand in for the file.", sound)
        names = ["", *(tenant.name for tenant in self._tenants.listed)]
        accounts = {name: Account(name) for name in names} | self._traffic.accounts
        for kind in ("prompt", "cached", "completion"):
            tokens = {name: account.tokens[kind] for name, account in accounts.items()}
            yield _family(f"tenant_{kind}_tokens_total", "Of ended generations.", tokens, "tenant")
        admitted = {name: account.admitted for name, account in accounts.items()}
        yield _family("tenant_requests_total", "Requests let in.", admitted, "tenant")
        held = {name: account.in_flight for name, account in accounts.items()}
        yield _family("tenant_requests_in_flight", "Requests running or queued.", held, "tenant")
        refused = CounterMetricFamily(
            "paceline_tenant_refused_requests", "Requests refused.", labels=["tenant", "reason"]
        )
        for name, account in accounts.items():
            for reason, count in {"tenant_limit": 0, "tenant_share": 0, **account.refused}.items():
                refused.add_metric([name, reason], count)
        yield refused
