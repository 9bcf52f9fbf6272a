# metrics.jsonl alone.
backend: none
