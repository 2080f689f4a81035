PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode
PEERS := .peers/upstream-1.9.2/.ready .peers/upstream-1.3.0/.ready
# Twice a small machine's cores, since a test spends about half of its time waiting.
WORKERS ?= 4

# Tests start thousands of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest lint fuzz stress bench test-versions lock setup programs

demo: .venv/.core
	$(BIN)/python examples/demo.py

# On a new machine the installs mostly wait for downloads, so they run side by side. The tests do not wait for the lint.
test:
	$(MAKE) --jobs 6 --no-print-directory pytest lint

# Some tests run make, which must not take this one's jobs for its own.
pytest: setup .venv/.compiled
	MAKEFLAGS= $(BIN)/pytest --numprocesses $(WORKERS) --quiet

lint: .venv/.all
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

fuzz: setup
	FUZZ_SCALE=$${FUZZ_SCALE:-30} $(BIN)/pytest -m fuzz --numprocesses 2 --timeout 3600 --quiet

stress: setup .toolchains/.all
	scripts/system-packages.sh sshfs
	$(BIN)/pytest stress --timeout 1800 --capture no --verbose

bench: setup
	scripts/system-packages.sh sshd=openssh-server socat rg=ripgrep
	npm install --silent --ignore-scripts --prefix .peers/sandboxes @openai/codex@0.177 @anthropic-ai/sandbox-runtime@0.0.84
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .peers/ours
	$(INSTALL) --python .peers/ours --constraint requirements.lock --reinstall-package connectonion-exec '.[mcp,ssh]'
	PYTHONPATH=tests $(BIN)/python -W ignore -m bench

# The tests again, at the lowest and at the newest versions that pyproject.toml allows.
test-versions: setup
	for resolution in lowest-direct highest; do \
		$(BIN)/uv venv --quiet --clear --python $(PYTHON) .peers/$$resolution && \
		$(INSTALL) --python .peers/$$resolution --resolution $$resolution --group dev --editable '.[all]' && \
		.peers/$$resolution/bin/pytest --numprocesses $(WORKERS) --quiet || exit; \
	done

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--all-extras --group dev --group bench pyproject.toml --output-file requirements.lock

setup: programs .venv/.all $(PEERS) .tools/.ready .toolchains/.quick

programs:
	scripts/system-packages.sh chromium nats-server git jq tree file less node=nodejs npm ip=iproute2 ps=procps \
		column=bsdextrautils lsb_release=lsb-release systemd-analyze=systemd shasum=perl openssl \
		bwrap=bubblewrap gcc curl wget busybox rg=ripgrep lsof netstat=net-tools pstree=psmisc rsync nginx git-lfs locale-gen=locales \
		ssh=openssh-client psql=postgresql-client pg_createcluster=postgresql

# The guards are tested against these beside the system's own. Without micromamba those tests are skipped, but in CI.
.tools/.ready:
	if command -v micromamba > /dev/null; then \
		micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge --override-channels \
			coreutils=9.11 git=2.56 ripgrep=15.2 && touch $@; \
	else echo "Install micromamba to test the guards against the newest coreutils, git and ripgrep too." >&2; fi

# Toolchains outside /usr, to build projects with in the sandbox, and a bubblewrap from before 0.12.
CONDA := micromamba create --yes --quiet --channel conda-forge --override-channels --prefix $(CURDIR)/.toolchains

.toolchains/.quick: | .tools/.ready
	if command -v micromamba > /dev/null; then \
		$(CONDA)/bubblewrap bubblewrap=0.11.1 && \
		$(CONDA)/quick python=$$($(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])') nodejs && touch $@; \
	else echo "Install micromamba to test the sandbox with real toolchains too." >&2; fi

.toolchains/.all:
	$(CONDA)/all go-nocgo rust openjdk maven cmake mise && touch $@

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Needs Python 3.11 or later: make PYTHON=python3.11")'
	@$(PYTHON) -c 'import ensurepip' 2> /dev/null || scripts/system-packages.sh ensurepip=python3-venv
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.lock uv

.venv/.core: pyproject.toml requirements.lock | $(BIN)/uv
	$(INSTALL) --python .venv --constraint requirements.lock --editable .
	touch $@

.venv/.all: .venv/.core hatch_build.py src/connectonion/cli/launcher.c
	scripts/system-packages.sh cc=build-essential
	$(INSTALL) --python .venv --requirement requirements.lock --reinstall-package connectonion-exec --editable .
	touch $@

# Compile the package and the tests once, or every worker would. A test that cannot be loaded fails in the real run.
.venv/.compiled: .venv/.all
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --collect-only > /dev/null || true
	touch $@

# Upstream is a peer to test against. It has our import name, so each version gets a venv of its own.
# It imports few of its 9,000 files, so they are not compiled ahead.
.peers/upstream-%/.ready: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) connectonion==$* typer==0.20.0
	touch $@
