# The default. docs/ablations.md compares the presets by their time to a tuned AdamW's loss.
defaults:
  - galore_orthogonal
