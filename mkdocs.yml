site_name: seqloader
site_dir: build/docs
strict: true
theme: readthedocs

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [tools/fence_examples.py]
            heading_level: 3
            separate_signature: true
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            members_order: source
            filters: ["!^_"]
            docstring_options:
              warn_missing_types: false

nav:
  - index.md
  - tutorial.md
  - Guides:
      - loader.md
      - tuning.md
      - datasets.md
      - images.md
      - migration.md
      - pipelines.md
      - large-data.md
      - shards.md
      - cache.md
      - sequences.md
      - language-models.md
      - wrappers.md
      - resuming.md
      - frameworks.md
      - faults.md
      - platforms.md
  - api.md
  - benchmarks.md
  - architecture.md
