site_name: dae-jax
site_dir: build/site
strict: true
theme: readthedocs
exclude_docs: "*.py"
not_in_nav: results/*.md
validation:
  anchors: warn
nav:
  - Tutorial: tutorial.md
  - How-to:
      - Training and applying models: training.md
      - Sweeps: sweeps.md
      - Comparing runs: comparing.md
      - Tables: tables.md
      - Outliers: outliers.md
      - Images and signals: denoising.md
      - Few labels: few-labels.md
      - Extending: extending.md
      - Functional API: functional.md
      - The 2008 benchmark: benchmark.md
  - Reference:
      - Commands: commands.md
      - Data: data.md
      - Model format: model-format.md
      - Python API: api.md
      - Performance: performance.md
  - Method: method.md
  - Results:
      - Overview: results/README.md
      - The papers: results/papers.md
      - Encoder consistency: results/encoder-consistency.md
      - Classification: results/classification.md
      - Imputation: results/imputation.md
      - Outliers: results/outliers.md
      - Denoising: results/denoising.md
validation:
  anchors: warn
markdown_extensions:
  - toc:
      slugify: !!python/name:markdown.extensions.toc.slugify_unicode
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/runtime_docstrings.py]
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            members_order: source
            separate_signature: true
