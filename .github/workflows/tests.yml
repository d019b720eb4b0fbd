name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      # A test worker can take 5 GB, and the runner has 16.
      PYTEST_XDIST_AUTO_NUM_WORKERS: 2
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Make room for torch, NVIDIA's libraries and the tests' environments
        run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /usr/share/swift
      # The build cache keys its own content, so the newest copy is always the best one.
      - uses: actions/cache/restore@v5
        id: cache
        with:
          path: ~/.cache/flexspec/build
          key: build-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: build-
      - run: .ci/run
      - uses: actions/cache/save@v5
        if: ${{ !cancelled() }}
        with:
          path: ~/.cache/flexspec/build
          key: ${{ steps.cache.outputs.cache-primary-key }}
