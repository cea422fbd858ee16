import pytest

from tests.engine.test_real_drafts import (  # noqa: F401
    test_adaptive_verification_counts_only_what_the_target_saw,
    test_ngram_counts_only_what_it_found,
)
from tests.engine.test_timing import (  # noqa: F401
    played,
    test_a_probes_step_takes_as_long_as_one_of_a_long_run_at_its_k,
)

pytestmark = pytest.mark.extended
