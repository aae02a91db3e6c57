site_name: keras-dist
theme:
  name: material
  font: false
markdown_extensions:
  - tables
  - pymdownx.superfences
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
nav:
  - Getting started: index.md
  - coming-from.md
  - Sharding a model:
      - search.md
      - choosing.md
      - layouts.md
      - auto-parallel.md
      - manual-regions.md
  - Large jobs:
      - large-models.md
      - dry-runs.md
      - long-context.md
      - experts.md
      - pipelines.md
      - attention.md
      - post-training.md
      - generation.md
      - lora.md
      - small-gpus.md
  - Where it runs:
      - gpu-machine.md
      - notebooks.md
      - many-hosts.md
      - slurm.md
      - backends.md
  - Reference:
      - api.md
      - coverage.md
      - performance.md
      - architecture.md
