"""ENGINE's rule for leaving a deep model early: stop when two heads in a row agree."""

import torch
from torch import Tensor


class EarlyExit:
    logits: Tensor
    """[outputs, classes]: those of the last head that each output reached."""
    heads_used: Tensor
    rows: Tensor | None = None
    """The outputs that have not left."""

    def update(self, logits: Tensor) -> Tensor:
        """Take the next head's logits for the outputs that have not left. Return which stay."""
        if self.rows is None:
            self.rows = torch.arange(len(logits), device=logits.device)
            self.logits, self.heads_used = logits.clone(), torch.ones_like(self.rows)
            return self.rows >= 0
        stays = logits.argmax(1) != self.logits[self.rows].argmax(1)
        self.logits[self.rows] = logits
        self.heads_used[self.rows] += 1
        self.rows = self.rows[stays]
        return stays
