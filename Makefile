# Every target sets up what it needs in .venv. The lists of packages are in pyproject.toml.
# If the compiler cannot find zlib.h, install zlib1g-dev (Debian, Ubuntu) or zlib-devel (Fedora).

PYTHON ?= python3
VENV := .venv
WORKERS ?= auto
ARGS ?=

BIN := $(CURDIR)/$(VENV)/bin
STAMPS := $(VENV)/stamps
INSTALL := python -m pip install --quiet --disable-pip-version-check
PYTEST := python -m pytest --numprocesses $(WORKERS)
KERNEL := tfd/_core.pyx $(wildcard tfd/_native/*/*)
PEER_FOLDERS := .peers/tfd-utils/.stamp .peers/protobuf-4.25/.stamp .peers/lhotse/.stamp .peers/decord/.stamp

RUN := env PATH="$(BIN):$$PATH"

.PHONY: fuzz test-sanitized test-versions help build demo test test-peers lint format bench man docs wheel clean missing
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-16s%s\n", $$1, $$2 }' Makefile

build: $(STAMPS)/tfd ## Compile the extension and install tfd into .venv, in editable form

demo: build ## Write a sample dataset, index it and time lookups
	$(RUN) python examples/demo.py $(ARGS)

test: build $(STAMPS)/group-test ## Run the tests that need only light packages
	$(RUN) $(PYTEST) --ignore tests/peers -m "not slow" $(ARGS)

test-peers: build $(STAMPS)/group-peers $(PEER_FOLDERS) ## Test against TensorFlow and other peers, and the packaging
	$(RUN) $(PYTEST) tests/peers $(ARGS)
	$(RUN) $(PYTEST) --ignore tests/peers -m slow

# Each set gets a new conda-forge environment and its own copy of the source, under build/versions.
VERSIONS ?= oldest newest free-threaded
CONDA_oldest := python=3.10
CONDA_newest := python-gil
CONDA_free-threaded := python-freethreading
PINS_oldest := --constraint ../floors.txt
# Prints each `name>=version` of tfd's dependencies and extras as `name==version`.
FLOORS := sed -n '/^dependencies/,/^\[project.scripts/p' pyproject.toml | grep -oE '[a-z][a-z0-9.-]*>=[0-9.]+' | sed 's/>=/==/' | sort -u
# Some packages that the tests import would switch the GIL back on. That tfd does not is checked first.
ENV_free-threaded := PYTHON_GIL=0
CHECK_free-threaded := python -c "import sys, tfd.pb2; assert not sys._is_gil_enabled()"

test-versions: $(VERSIONS:%=test-version-%) ## Run the light tests on the oldest, newest and free-threaded Python (micromamba)

test-version-%:
	$(if $(CONDA_$*),,$(error VERSIONS takes oldest, newest and free-threaded, not $*))
	rm -rf build/versions/$* && mkdir -p build/versions/$*/source
	tar -cf - --exclude '*.so' --exclude __pycache__ $(filter-out build dist %.egg-info,$(wildcard *)) | \
		tar -xf - -C build/versions/$*/source
	ln -s "$(CURDIR)/../shared" build/versions/$*/shared
	$(FLOORS) > build/versions/$*/floors.txt
	micromamba create --quiet --yes --prefix "$(CURDIR)/build/versions/$*/env" \
		--override-channels --channel conda-forge $(CONDA_$*) "pip>=25.1"
	cd build/versions/$*/source && export PATH="$(CURDIR)/build/versions/$*/env/bin:$$PATH" && \
		$(INSTALL) --group test --editable . $(PINS_$*) && $(or $(CHECK_$*),true) && \
		python -VV && python -m pip freeze --exclude-editable | xargs && \
		$(ENV_$*) $(PYTEST) --ignore tests/peers -m "not slow" $(ARGS)

# An instrumented copy of the package, apart from the one that is timed. $(1) is its folder, $(2) its flags.
SANITIZE := -O1 -g -fno-wrapv -fno-omit-frame-pointer -fsanitize=address,undefined -fno-sanitize-recover=all
SANITIZED := PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0:handle_sigbus=0:allocator_may_return_null=1
KERNEL_TESTS := native features storage/test_read_ahead.py read/test_batches.py read/test_damaged_data.py \
	read/test_changed_shards.py formats/test_tar_parser.py order/test_shuffles.py order/test_stream.py \
	read/test_planner.py read/test_lookups.py read/test_packing.py
FUZZ_TARGETS ?= framing example tar index ten tensor stored_array npy jpeg png hadoop packing \
	pieces ranges memory_file audio video headers
FUZZ_SECONDS ?= 600
instrument = rm -rf $(1) && mkdir -p $(1) && cp -R tfd benchmarks fuzz tests Makefile pyproject.toml $(1) && rm -f $(1)/tfd/*.so && \
	TFD_BUILD_FLAGS="$(SANITIZE) $(2)" $(RUN) python setup.py --quiet build_ext --build-lib $(1) --build-temp $(1)/temp

test-sanitized: build $(STAMPS)/group-test ## Run the kernel's tests under ASan and UBSan (GCC)
	$(call instrument,build/sanitized)
	cd build/sanitized && $(RUN) $(SANITIZED) LD_PRELOAD=$$(gcc -print-file-name=libasan.so) \
		$(PYTEST) -m "not slow" -k "not qemu and not emulat" $(KERNEL_TESTS:%=tests/%) $(ARGS)

fuzz: build $(STAMPS)/group-fuzz ## Fuzz each parser for FUZZ_SECONDS under ASan and UBSan (Clang)
	export CC=clang LDSHARED="clang -shared"; $(call instrument,build/fuzzed,-fsanitize=fuzzer-no-link)
	cd build/fuzzed && runtime=$$($(RUN) python -c "import atheris; print(atheris.path())")/asan_with_fuzzer.so && \
		printf '%s\n' $(FUZZ_TARGETS) | xargs -I {} -P $$(getconf _NPROCESSORS_ONLN) \
		$(RUN) $(SANITIZED):max_allocation_size_mb=64:malloc_context_size=0:quarantine_size_mb=32 LD_PRELOAD=$$runtime \
		python -m fuzz {} ../fuzz-corpus -close_fd_mask=2 -max_total_time=$(FUZZ_SECONDS)

lint: build $(STAMPS)/group-lint ## Check style and types
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) cython-lint $(filter %.pyx %.pxd %.pxi,$(KERNEL))
	$(RUN) mypy
	$(RUN) python -m mypy.stubtest tfd._core --allowlist .ci/stubtest-allowlist --ignore-unused-allowlist

format: $(STAMPS)/group-lint ## Sort imports and format the code
	$(RUN) ruff check --select I --fix .
	$(RUN) ruff format .

bench: build $(STAMPS)/group-bench .peers/tfd-utils/.stamp .peers/litdata/.stamp .peers/lhotse/.stamp .peers/decord/.stamp .peers/image-loaders/.stamp ## Measure tfd beside its peers; options go in ARGS="..."
	$(RUN) python -m benchmarks $(ARGS)

man: build $(STAMPS)/group-test ## Regenerate the man pages and completion scripts from the command's parser
	$(RUN) python man/generate.py

docs: $(STAMPS)/group-docs ## Build the manual into build/site; a broken link or docstring fails it
	$(RUN) NO_MKDOCS_2_WARNING=1 mkdocs build --strict

# auditwheel gives the oldest manylinux tag that the symbols of this machine's C library allow.
# LDSHARED leaves out the library path that some Pythons link with, which would name a folder of this machine.
wheel: $(STAMPS)/group-wheel ## Build the sdist, and from it a manylinux wheel, into dist (Linux)
	rm -rf build/wheel
	$(RUN) LDSHARED="$(CC) -shared" python -m build --no-isolation --outdir build/wheel
	$(RUN) auditwheel repair --strip --wheel-dir dist build/wheel/*.whl
	mv build/wheel/*.tar.gz dist

clean: ## Remove what the build made, but not the installed packages
	rm -rf build dist tfd.egg-info tfd/_core.*.so

# pip reads dependency groups from version 25.1.
$(STAMPS)/venv:
	test -x "$(BIN)/pip" || $(PYTHON) -m venv $(VENV)
	$(RUN) $(INSTALL) "pip>=25.1"
	@mkdir -p $(@D) && touch $@

.PRECIOUS: $(STAMPS)/group-%
$(STAMPS)/group-%: pyproject.toml $(STAMPS)/venv
	$(RUN) $(INSTALL) --group $*
	@touch $@

$(STAMPS)/tfd: $(KERNEL) setup.py $(STAMPS)/group-build $(if $(wildcard tfd/_core.*.so),,missing)
	$(RUN) $(INSTALL) --no-build-isolation --editable .
	@touch $@

.peers/%/.stamp: pyproject.toml $(STAMPS)/venv
	rm -rf $(@D)
	$(RUN) $(INSTALL) --no-deps --target $(@D) --group $*
	@touch $@
