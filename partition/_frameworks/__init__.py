"""Who is calling, and the guards. Nothing here imports Lightning, Accelerate or transformers."""

from partition._frameworks import stock

stock.install()
