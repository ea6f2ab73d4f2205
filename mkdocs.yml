site_name: jaxstat
strict: true
exclude_docs: "*.py"
hooks: [docs/build_hooks.py]
theme:
  name: readthedocs
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            inherited_members: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
nav:
  - Start: index.md
  - From R and statsmodels: migrating.md
  - Models:
      - regression.md
      - data.md
      - labels.md
      - inference.md
      - linear.md
      - responses.md
      - likelihoods.md
      - failures.md
  - Many fits:
      - batches.md
      - bootstrap.md
      - simulation.md
      - selection.md
  - Multivariate:
      - components.md
      - classification.md
      - clustering.md
  - Around them:
      - storage.md
      - plots.md
      - jax.md
      - scale.md
      - sklearn.md
  - reference.md
  - benchmarks.md
  - architecture.md
