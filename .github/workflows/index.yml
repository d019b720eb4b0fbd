# Writes the index anew from the wheels of every release. Start it by hand after deleting one.
name: index

on:
  workflow_call:
  workflow_dispatch:

permissions: {}

jobs:
  index:
    runs-on: ubuntu-24.04
    concurrency: pages
    permissions:
      contents: read
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    defaults:
      run:
        shell: bash # with pipefail, so that a failed listing cannot drop a release
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Download the wheels of every release
        run: |
          gh api --paginate "repos/$GH_REPO/releases" --jq "$TAGS_WITH_WHEELS" |
            xargs --delimiter '\n' --max-args 1 --no-run-if-empty \
              gh release download --pattern '*.whl' --dir dist --
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          TAGS_WITH_WHEELS: >-
            .[] | select((.draft | not) and any(.assets[]; .name | endswith(".whl"))) | .tag_name
      - run: python3 -m wheels index --wheels dist --output dist/index --no-inspect
      - run: >-
          python3 -m wheels.release relink dist/index
          "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download"
      - uses: actions/upload-pages-artifact@v5
        with:
          path: dist/index
      - uses: actions/deploy-pages@v5
        id: pages
