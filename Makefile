PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install demo test benchmark gpu-check

install: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/python dqn_atari.py --exp-name demo --total-timesteps 10000 --learning-starts 4000 --buffer-size 10000 \
		--exploration-fraction 0.5 --log-every 200
	$(BIN)/python ppo_procgen.py --exp-name demo --total-timesteps 12288 --num-envs 16 --num-steps 128 \
		--num-minibatches 4
	@echo
	@echo "Both agents have trained. See their curves with: $(BIN)/tensorboard --logdir runs"

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

benchmark: $(READY)
	$(BIN)/python -m benchmarks.speed

# Installs nothing, so that it also works on a GPU host with no network. Rehearse with FLAGS="--device cpu".
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check $(FLAGS)
