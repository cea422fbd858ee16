"""The rule that both model runners share. Nothing here waits for the device."""

from typing import Any

import torch

from drafting.sources import NO_TOKEN


def position_table(ends: Any, width: int) -> Any:
    """[request, width]: its rows of the logits, and then its last row again. `ends` gives where
    each request's rows end."""
    starts = torch.nn.functional.pad(ends[:-1], (1, 0))
    return torch.minimum(
        starts[:, None] + torch.arange(width, device=ends.device), ends[:, None] - 1
    )


def keep_while(right: Any, samples: Any, table: Any) -> Any:
    """[request, width]: the samples up to the first wrong draft, and then `NO_TOKEN`. `right`
    [request, width - 1] says which drafts are right, and may say anything past a request's last."""
    drafted = table[:, 1:] > table[:, :-1]
    wrong = (~(right & drafted)).cumsum(dim=1) > 0
    return samples.masked_fill(torch.nn.functional.pad(wrong, (1, 0)), NO_TOKEN)
