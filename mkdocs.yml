site_name: trace-jax
strict: true
exclude_docs: "*.py\n__pycache__/"
hooks: [docs/generated.py]

theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another site
  navigation_depth: 2
extra_css: [manual.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., data, analysis, launch]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            docstring_options: { warn_missing_types: false }

nav:
  - index.md
  - Guides:
      - guides/log.md
      - guides/skill.md
      - guides/cause.md
      - guides/jax.md
      - guides/papers.md
      - guides/cluster.md
  - What it reads:
      - checkpoints.md
      - models.md
      - skills.md
      - data.md
      - logs.md
  - What it tells:
      - report.md
      - findings.md
      - signals.md
      - explain.md
      - forks.md
      - run-folder.md
  - Interfaces:
      - commands.md
      - own-model.md
      - experiments.md
      - api.md
  - Evidence:
      - calibration.md
      - performance.md
      - papers.md
      - reproduction.md
  - architecture.md
