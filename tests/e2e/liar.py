"""Workers whose verification is broken, as a wrong kernel might leave it."""

from drafting.engine.patches.gated_delta_net import SHORT_DRAFTS
from drafting.engine.support import limits
from drafting.engine.workers.cpu import CpuWorker


class Liar(CpuWorker):
    lengths = range(1, 65)

    def execute_model(self, scheduler_output):
        self._drafts = scheduler_output.scheduled_spec_decode_tokens
        return super().execute_model(scheduler_output)

    def sample_tokens(self, *args, **kwargs):
        output = super().sample_tokens(*args, **kwargs)
        for name, tokens in zip(output.req_ids, output.sampled_token_ids, strict=False):
            if tokens and len(self._drafts.get(name, ())) in self.lengths:
                tokens[-1] = abs(tokens[-1] - 1)
        return output


class LiarAtThree(Liar):
    lengths = (3,)


class Unheld(CpuWorker):
    """Lets K change on a hybrid model, with vLLM's own kernel. The scheduler is made later, in the
    same process."""

    def __init__(self, *args, **kwargs):
        limits.needs_whole_drafts = lambda _: False
        super().__init__(*args, **kwargs)

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        SHORT_DRAFTS.undo()
