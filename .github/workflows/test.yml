name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    strategy:
      fail-fast: false
      matrix:
        target: [test, test-oldest]
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install torch's CPU build
        run: |
          python -m venv .venv
          .venv/bin/pip install "$(grep '^torch==' requirements/torch.txt)" \
            --index-url https://download.pytorch.org/whl/cpu
      - run: make ${{ matrix.target }}
