site_name: bayesdrop
site_description: Exact Bayesian dropout for PyMC models
theme:
  name: material
  font: false
nav:
  - index.md
  - method.md
  - when-it-helps.md
  - Any PyMC model: models.md
  - inference.md
  - Rate, prediction, plots: workflow.md
  - checking.md
  - Builders and adapters:
      - glm.md
      - search.md
      - priors.md
      - data.md
      - groups.md
      - networks.md
      - sklearn.md
      - bambi.md
      - dask.md
      - file-format.md
  - accuracy.md
  - benchmarks.md
  - limits.md
  - api.md
  - architecture.md
  - extending.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            inherited_members: true
            merge_init_into_class: true
            filters: ["!^_"]
markdown_extensions:
  - tables
  - pymdownx.superfences
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
