PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
SEED ?= 1
STEPS ?= 8e5

.PHONY: install pong demo test benchmark gpu-check

install: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# docs/results.md says how these flags were found. After Ctrl-C, the same command continues; more STEPS extend it.
pong: $(READY)
	$(BIN)/python pqn_atari.py --env-id PongNoFrameskip-v4 --seed $(SEED) --run-dir runs/pong-$(SEED) --save-model \
		--total-timesteps $(STEPS) --num-envs 32 --num-steps 16 --update-epochs 2 --learning-rate 4e-4 --gamma 0.98 \
		--q-lambda 0.8 --model-scale 0.5 --frame-differences --head-gain 0.05 --eval-epsilon 0.01
	$(BIN)/python -m cleanrl_utils.enjoy --run-dir runs/pong-$(SEED) --eval-episodes 1 --inspect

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
