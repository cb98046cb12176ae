site_name: doqjax
site_description: Decision-oriented quantization in JAX
use_directory_urls: false  # So that the built pages also open from a folder.

theme:
  name: material
  font: false  # The site loads nothing from elsewhere.
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

nav:
  - Start: index.md
  - install.md
  - Design:
      - choosing.md
      - extending.md
      - channels.md
      - codes.md
      - senders.md
      - links.md
      - learning.md
      - jax.md
      - recipes.md
  - Results:
      - studies.md
      - cli.md
      - plots.md
      - files.md
      - device.md
  - Reference:
      - api.md
      - paper.md
      - benchmarks.md
      - file-format.md
      - internals.md

exclude_docs: "*.py*"

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            extensions: [docs/reference.py]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
