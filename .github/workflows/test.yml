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
        target:
          - test
          - test-rest
          - repeats-tensorflow repeats-jax repeats-torch
          - extras
          - stack-oldest
          - stack-colab stack-colab-torch
          - stack-hub
    uses: ./.github/workflows/make.yml
    with:
      target: ${{ matrix.target }}
