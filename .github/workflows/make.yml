name: make

on:
  workflow_call:
    inputs:
      target:
        type: string
        required: true

jobs:
  make:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      PIP_FIND_LINKS: ${{ github.workspace }}/dist
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last one is the default.
          python-version: |
            3.13
            3.11
      - name: Fetch torch's CPU build, which pip then prefers
        run: >
          python -m pip download --no-deps --dest dist --requirement requirements/torch.txt
          --index-url https://download.pytorch.org/whl/cpu
      - run: make --keep-going ${{ inputs.target }}
