site_name: marl
site_description: Multi-agent RL for PettingZoo envs whose agents are born, die and come back
strict: true
use_directory_urls: false
exclude_docs: site_hooks.py
hooks: [docs/site_hooks.py]

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy, search.highlight]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., envs]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true

markdown_extensions:
  - tables
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences

validation:
  nav: {omitted_files: warn}
  links: {anchors: warn, unrecognized_links: warn}
