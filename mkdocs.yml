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
  - switching.md
  - Make it faster: [tuning.md, datasets.md, cache.md, wrappers.md]
  - tables.md
  - images.md
  - audio-video.md
  - Text: [sequences.md, language-models.md]
  - Large or remote data: [large-data.md, shards.md]
  - resuming.md
  - long-runs.md
  - frameworks.md
  - faults.md
  - tutorial.md
  - Reference:
      - api.md
      - reference/differences.md
      - reference/loader.md
      - reference/workers.md
      - reference/pipelines.md
      - reference/datasets.md
      - reference/images.md
      - reference/text.md
      - reference/shards.md
      - reference/cache.md
      - reference/resuming.md
      - reference/frameworks.md
      - reference/wrappers.md
      - reference/faults.md
      - platforms.md
  - benchmarks.md
  - architecture.md
  - contributing.md
