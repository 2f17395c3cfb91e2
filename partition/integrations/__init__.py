"""All that knows Lightning, Accelerate or Trainer. The private modules import none of them."""

import partition._frameworks  # noqa: F401
