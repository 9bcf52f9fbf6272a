# The default. docs/configuration.md compares the presets.
defaults:
  - galore_projected
