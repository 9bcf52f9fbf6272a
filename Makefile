# make train | smoke [ARGS="KEY=VALUE ..."] [NPROC=n]    make sweep [SWEEP=name]    make test | bench
# The first use builds .venv. PYTHON=PATH names an existing environment, or its interpreter, instead.

NPROC ?= 1
SWEEP ?= smoke

ifeq ($(origin PYTHON),undefined)
PYTHON := .venv/bin/python
SETUP := .venv/.ready
endif
# ARGS goes to the shell as it was typed, so quotes and Hydra's ${...} survive.
unexport ARGS
RUN = python="$(patsubst ~/%,$(HOME)/%,$(PYTHON))"; [ ! -d "$$python" ] || python="$$python/bin/python"; exec "$$python"
LAUNCH = $(if $(filter-out 1,$(NPROC)),-m galore_fp8.training.launch $(NPROC))

.PHONY: train test smoke bench sweep setup

train: $(SETUP)
	@$(RUN) $(LAUNCH) train.py $(value ARGS)

test: $(SETUP)
	@$(RUN) -m pytest $(if $(value ARGS),$(value ARGS),-n auto --maxprocesses 8 --dist loadfile)

smoke: $(SETUP)
	@$(RUN) $(LAUNCH) -m galore_fp8 smoke $(value ARGS)

bench: $(SETUP)
	@$(RUN) -m galore_fp8 bench $(value ARGS)

sweep: $(SETUP)
	@$(RUN) -m galore_fp8 sweep "$(SWEEP)" $(value ARGS)

setup: $(SETUP)

.venv/.ready: pyproject.toml
	@sh scripts/make_venv.sh
	@touch $@
