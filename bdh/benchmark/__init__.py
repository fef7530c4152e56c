"""`bdh benchmark`: our paths beside baselines, each in a process of its own."""
