name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test, test-slow, wheel]
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7  # uv installs the Python that .python-version names
      - run: make ${{ matrix.target }} EXTRAS=dev,heic,torch
        env:
          UV_TORCH_BACKEND: cpu  # the CUDA wheels take 3 GB of the runner's disk
