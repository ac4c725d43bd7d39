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
  - layers.md
  - accelerate.md
  - streaming.md
  - tiling.md
  - large-scenes.md
  - ragged.md
  - other-models.md
  - porting.md
  - other-libraries.md
  - flax.md
  - resizing.md
  - sampling.md
  - checkerboard.md
  - periodic.md
  - sharding.md
  - reference.md
  - limits.md
  - performance.md
  - benchmarks.md
  - api.md
  - contributing.md
  - structure.md
