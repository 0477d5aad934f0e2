site_name: pinproto
site_description: Get any PyTorch batch from the dataset to the device, fast and with nothing lost.
theme:
  name: material
  font: false
  features: [content.code.copy]
extra_css: [style.css]
nav:
  - Home: index.md
  - Loading: loading.md
  - Batching: batching.md
  - Exact and resumable loading: exact.md
  - Frameworks: frameworks.md
  - Prefetching: prefetching.md
  - The contract: contract.md
  - Supported types: types.md
  - Extending: extending.md
  - Typing: typing.md
  - Replacing your helper: migrating.md
  - Troubleshooting: troubleshooting.md
  - Benchmarks:
      - Method and targets: benchmarks.md
      - Results: results/results.md
  - API reference: api.md
  - Architecture: architecture.md
validation:
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            show_overloads: false
            heading_level: 3
