site_name: jaxpad
strict: true
theme: readthedocs
markdown_extensions: [pymdownx.superfences]
hooks: [tools/site_index.py]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            extensions: [tools/site_examples.py]
            show_source: false
            docstring_options: {warnings: false}
nav:
  - index.md
  - reference.md
  - resizing.md
  - flax.md
  - porting.md
  - accelerate.md
  - tiling.md
  - streaming.md
  - ragged.md
  - periodic.md
  - sharding.md
  - checkerboard.md
  - limits.md
  - performance.md
  - api.md
  - structure.md
