"""From a `dataset` table to arrays of pixels."""
