rules:
  unpinned-uses:
    config:
      policies:
        # GitHub's own actions may follow a tag. Any other needs a commit.
        actions/*: ref-pin
  # It asks for `uses: $/...`, which actionlint refuses.
  self-repository:
    disable: true
