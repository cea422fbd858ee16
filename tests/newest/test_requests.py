import pytest

from tests.engine.test_requests import (
    case,
    check_requests,
    test_requests_draw_on_every_sampling_parameter,  # noqa: F401
)

CASES = [
    case("eagle3", "async", quick=True),
    *(case(pair, "async") for pair in ("draft_model", "lookup", "dflash")),
    case("separate", "V2"),
    *(case("eagle3", "async", options) for options in ("lora", "sampled drafts")),
]


@pytest.mark.parametrize(("pair", "runner", "options", "batches"), CASES)
def test_each_request_gets_what_it_gets_without_a_drafter(models, pair, runner, options, batches):
    check_requests(models, pair, runner, options, batches)
