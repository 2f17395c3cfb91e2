"""From a store to batches: dataset, sampler and loader."""
