# Copy to .github/workflows/model.yml. It expects requirements.txt to name plantcompress's git URL, and
# recipe.yaml, its images and a saved baseline/ directory to be in the repository.
name: model
on:
  pull_request:
  # A pull request can restore only its own cache and its base branch's, so the base branch must run too.
  push:
    branches: [main]
permissions:
  contents: read
jobs:
  model:
    runs-on: ubuntu-latest
    env:
      PLANTCOMPRESS_CACHE: .plantcompress-cache
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.14"
          cache: pip
      - run: pip install -r requirements.txt
      - uses: actions/cache@v6
        with:
          path: .plantcompress-cache
          key: plantcompress-${{ github.sha }}
          restore-keys: plantcompress-
      - run: plantcompress run recipe.yaml --out run
      - run: plantcompress check run --baseline baseline --max-slowdown 20% --junit junit.xml
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: report
          path: |
            run/report.*
            junit.xml
