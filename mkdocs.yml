site_name: bayesdrop
site_description: Exact Bayesian dropout for PyMC models
theme:
  name: material
  font: false
nav:
  - index.md
  - when-it-helps.md
  - Your own PyMC model:
      - Adding dropout: models.md
      - inference.md
      - Rate, prediction, plots: workflow.md
      - checking.md
  - Models from a table:
      - glm.md
      - search.md
      - data.md
      - groups.md
      - networks.md
      - file-format.md
  - Other libraries:
      - sklearn.md
      - bambi.md
      - dask.md
  - Reference:
      - method.md
      - priors.md
      - limits.md
      - api.md
  - Measurements:
      - accuracy.md
      - validation.md
      - benchmarks.md
  - For contributors:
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
