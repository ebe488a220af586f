PYTHON ?= $(if $(shell command -v python3.14),python3.14,python3)
VENV ?= .venv
BIN := $(VENV)/bin
# edit-lists is built from source, with a C++ compiler.
EXTRAS ?= web,cluster,heic,text,edit-lists
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python

.PHONY: install demo test lint browser reference

demo: $(VENV)/product
	$(BIN)/smallobjdb demo

install: $(VENV)/development

test: $(VENV)/development browser
	$(BIN)/pytest

lint: $(VENV)/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

reference: $(VENV)/product
	$(BIN)/python -m scripts.reference

# The explorer's tests drive Chromium.
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
browser:
	@command -v chromium >/dev/null && command -v chromedriver >/dev/null || \
	{ command -v apt-get >/dev/null && $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq chromium chromium-driver; } || \
	echo "Put Chromium and ChromeDriver on PATH for the explorer's tests." >&2

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/product: pyproject.toml | $(BIN)/uv
	$(INSTALL) --only-binary :all: --requirements pyproject.toml
	$(INSTALL) --editable .
	touch $@

# On Python 3.15, only a pre-release of scikit-image has a wheel.
$(VENV)/development: $(VENV)/product
	$(INSTALL) --only-binary scikit-image --editable ".[$(EXTRAS)]" --group dev
	touch $@
