# On a tag it publishes. Started by hand on a branch, it does everything but that.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  plan:
    runs-on: ubuntu-24.04
    outputs:
      matrix: ${{ steps.table.outputs.matrix }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - if: github.ref_type == 'tag'
        run: python3 -m wheels.release check-tag -- "$GITHUB_REF_NAME"
      - id: table
        run: |
          matrix=$(python3 -m wheels.matrix)
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"

  tests:
    needs: plan
    uses: ./.github/workflows/tests.yml

  # No cache is restored: what is published is compiled from the tag alone.
  engine:
    needs: plan
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Make room for the image and NVIDIA's libraries
        run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /usr/share/swift
      - run: pip install "cibuildwheel>=4.4,<5"
      - run: python -m wheels.release cibuildwheel "$LABEL"
        env:
          LABEL: ${{ matrix.label }}
      - uses: actions/upload-artifact@v7
        with:
          name: dist-${{ matrix.label }}
          path: dist/
          if-no-files-found: error

  cpu-and-sdist:
    needs: plan
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: pip install build
      # Two calls, because a wheel that is built from the sdist has no label.
      - run: python -m build --sdist
      - run: python -m build --wheel --config-setting=cuda_arch=none
      - run: pip install --no-cache-dir dist/*.whl
      - run: flexspec doctor --run
      - uses: actions/upload-artifact@v7
        with:
          name: dist-cpu-and-sdist
          path: dist/
          if-no-files-found: error

  inspect:
    needs: [engine, cpu-and-sdist]
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v8
        with:
          pattern: dist-*
          path: dist
          merge-multiple: true
      - run: python3 -m wheels.release check-files dist
      - run: python3 -m wheels inspect dist/*.whl

  # The one job that may write to the repository runs none of its code.
  publish:
    needs: [tests, inspect]
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          pattern: dist-*
          path: dist
          merge-multiple: true
      # Neither command replaces a file, whose hash someone may have pinned.
      - run: |
          if gh release view "$GITHUB_REF_NAME" > /dev/null; then
            gh release upload "$GITHUB_REF_NAME" dist/*
          else
            gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
          fi
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}

  index:
    needs: publish
    uses: ./.github/workflows/index.yml
    permissions:
      contents: read
      pages: write
      id-token: write
