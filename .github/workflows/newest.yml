name: newest versions

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  make:
    uses: ./.github/workflows/make.yml
    with:
      target: stack-newest stack-newest-torch
