# conda-forge's PyMC can lag behind the version needed, so the project comes through pip.
name: bayesdrop
channels:
  - conda-forge
dependencies:
  - python=3.12
  - graphviz
  - pip
  - pip:
      - -e .[all]
