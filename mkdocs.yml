site_name: safevec
site_description: Fast vector environments for reinforcement learning that survive crashing simulators
strict: true
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: sphinx
            docstring_options: {warnings: false}
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            show_root_toc_entry: false
            separate_signature: true
            show_bases: false
            show_source: false
            heading_level: 2
nav:
  - index.md
  - migrating.md
  - libraries.md
  - crashes.md
  - checkpoints.md
  - speed.md
  - evaluation.md
  - multi-agent.md
  - simulators.md
  - ray.md
  - troubleshooting.md
  - Reference:
      - Classes and options: reference.md
      - api.md
      - crash-rules.md
      - resuming.md
      - settings.md
      - rerun.md
      - logging.md
      - differences.md
      - platforms.md
      - performance.md
      - architecture.md
