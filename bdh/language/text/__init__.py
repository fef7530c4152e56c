"""From a `dataset` table to batches: sources, decoding, records, tokens, windows."""
