"""What our client and a governed server say to each other in `_meta`. Models cannot write there."""

from typing import Literal

KEY = "counterfoil/idempotency-key"
"""On a call: text that is the same for each attempt of one effect."""

EFFECT = "counterfoil/effect"
"""On a listed tool, as `true`: a call that repeats a key gets the first one's outcome, and is not carried out again."""

OUTCOME = "counterfoil/outcome"
"""On a result that has `isError`: an object with a `status`, a `code`, and any `approval_id` or `effect_id`."""

Status = Literal[
    "pending",  # Nothing was done. Once `approval_id` is approved, the same call goes through.
    "declined",  # Nothing was done under this key, and nothing will be.
    "unknown",  # It may have been done. The same call gets the outcome, once there is one.
]
