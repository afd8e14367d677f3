PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
SEED ?= 1
STEPS ?= 8e5
SEEDS ?= $(SEED)
WORKERS ?= 2
RECIPE ?= bbf-laptop
OUT ?= runs/atari-100k-$(RECIPE)

.PHONY: install pong mujoco atari-100k demo quick test benchmark gpu-check

install: $(READY)

# pip would compile on one core, with the libraries' tests. Some files are for another Python, and do not compile.
$(READY): pyproject.toml constraints.txt cleanrl_utils/__init__.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev,mujoco]'
	$(BIN)/python -m compileall -qq -j 0 -x /tests/ .venv/lib || true
	@$(BIN)/python -c 'from cleanrl_utils.accelerate import gpu; print(gpu.verdict())'
	touch $@

# docs/pqn.md says how these flags were found. After Ctrl-C, the same command continues; more STEPS extend it.
pong: $(READY)
	$(BIN)/python pqn_atari.py --env-id PongNoFrameskip-v4 --seed $(SEED) --run-dir runs/pong-$(SEED) --save-model \
		--total-timesteps $(STEPS) --num-envs 16 --num-steps 64 --num-minibatches 16 --update-epochs 2 \
		--learning-rate 5e-4 --gamma 0.98 --q-lambda 0.9 --start-e 0.3 --exploration-fraction 0.3 \
		--model-scale 0.5 --frame-differences --head-gain 0.05 --eval-epsilon 0.01
	$(BIN)/python -m cleanrl_utils.enjoy --run-dir runs/pong-$(SEED) --eval-episodes 1 --inspect

# After Ctrl-C, the same command continues. If the machine cannot draw, the second line says what it lacks.
mujoco: $(READY)
	$(BIN)/python ppo_continuous_action.py --env-id Hopper-v4 --seed $(SEED) --run-dir runs/hopper-$(SEED) --save-model $(FLAGS)
	$(BIN)/python -m cleanrl_utils.enjoy --run-dir runs/hopper-$(SEED) --eval-episodes 1 --capture-video

# The recipes of docs/atari-100k.md. After Ctrl-C, the same command continues.
recipe.bbf-laptop := bbf_atari.py --exp-name bbf-laptop --preset laptop --save-model
recipe.bbf := bbf_atari.py --exp-name bbf --save-model
recipe.der := rainbow_atari.py --exp-name der --network small --hidden-size 256 --noisy-std 0.1 --n-step 20 --max-grad-norm 10 \
	--learning-rate 1e-4 --target-network-frequency 2000 --total-timesteps 1e5 --buffer-size 1e5 \
	--learning-starts 1600 --train-frequency 1 --no-fire-reset --save-model --eval-episodes 100
# A game is spelled as in the suite, so that the whole study finds the runs of a narrower one.
ENV_IDS := $(or $(foreach game,$(GAMES),$(game)$(if $(findstring -,$(game)),,NoFrameskip-v4)),atari-100k)

atari-100k: $(READY)
	$(if $(recipe.$(RECIPE)),,$(error RECIPE takes bbf-laptop, bbf or der))
	$(BIN)/python -m cleanrl_utils.benchmark --env-ids $(ENV_IDS) --seeds $(SEEDS) --workers $(WORKERS) --out "$(OUT)" \
		--command "$(strip python $(recipe.$(RECIPE)) $(FLAGS))" $(addprefix --code ,$(CODE))
	$(BIN)/python -m cleanrl_utils.report "$(OUT)" --score evaluation --baselines --out "$(OUT)/report"

demo: $(READY)
	$(BIN)/python dqn_atari.py --exp-name demo --total-timesteps 10000 --learning-starts 4000 --buffer-size 10000 \
		--exploration-fraction 0.5 --log-every 200
	$(BIN)/python ppo_procgen.py --exp-name demo --total-timesteps 12288 --num-envs 16 --num-steps 128 \
		--num-minibatches 4
	@echo
	@echo "Both agents have trained. See their curves with: $(BIN)/tensorboard --logdir runs"

# The tests start hundreds of commands, each of which would otherwise compile the package again.
quick test: export PYTHONDONTWRITEBYTECODE :=

quick: $(READY)
	$(BIN)/ruff check .
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m quick

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy & $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal; status=$$?; wait $$! && exit $$status

benchmark: $(READY)
	$(BIN)/python -m benchmarks.speed $(FLAGS)

# Installs nothing, so that it also works on a GPU host with no network. Rehearse with FLAGS="--device cpu".
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check $(FLAGS)
