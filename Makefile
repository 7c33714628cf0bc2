PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# uv leaves compiling to the first import. Without its result, every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest lint browser system-packages

demo: .venv/installed
	$(BIN)/plantcompress run quickstart

# Another CPU rounds differently, so it trains another model: the accuracy tolerances cover a change of seed.
test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(MAKE) -j 3 pytest demo lint
	$(BIN)/plantcompress check runs/quickstart --min-accuracy 60% --baseline tests/baseline \
		--max-accuracy-drop 10% --max-class-drop 40% --max-size-increase 5% --max-slowdown 30%

pytest: .venv/installed-dev browser
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# Chromium renders the report page, GCC builds the generated C code, and Arm GCC and QEMU run it on a Cortex-M4.
# Where apt cannot add them, Playwright supplies Chromium and the tests that need the others are skipped.
SYSTEM_PACKAGES = $(strip \
	$(if $(shell command -v chromium || command -v google-chrome),,chromium) \
	$(if $(shell command -v cc),,gcc libc6-dev) \
	$(if $(shell command -v arm-none-eabi-gcc),,gcc-arm-none-eabi libnewlib-arm-none-eabi) \
	$(if $(shell command -v qemu-system-arm),,qemu-system-arm))

system-packages:
	test -z "$(SYSTEM_PACKAGES)" \
		|| (apt-get update -qq && apt-get install -qq --no-install-recommends $(SYSTEM_PACKAGES) > /dev/null) \
		|| echo "apt-get could not install: $(SYSTEM_PACKAGES)"

# The deployment page's example needs onnxruntime-web.
browser: .venv/installed-dev system-packages
	command -v chromium || command -v google-chrome || $(BIN)/playwright install chromium
	npm install --loglevel error --prefix tests/web

.venv/installed: pyproject.toml .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python .venv --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/uv pip install --quiet --python .venv --editable '.[dev]'
	touch $@
