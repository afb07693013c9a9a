site_name: rnnx
site_description: Recurrent networks in which any cell, with any mask, runs fused on any device
site_dir: build/site
strict: true
exclude_docs: _hooks/
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md, examples]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# The site fetches nothing: it has no web font, its equations are MathML, and its search index is a script.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra:
  generator: false
  polyfills: [assets/iframe-worker.js]
extra_css: [assets/style.css]

hooks: [docs/_hooks/equations.py, docs/_hooks/repository.py]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search:
      separator: '[\s\-,:!=\[\]()"`/.]+'
  - offline
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/_hooks/runtime_names.py]
            docstring_style: google
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, returns_multiple_items: false, returns_named_value: false}
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            line_length: 100
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/from-pytorch.md
      - tutorials/own-cell.md
      - tutorials/ragged-batches.md
      - tutorials/streaming-and-export.md
  - Guides:
      - guides/devices.md
      - guides/speed.md
      - guides/saving.md
      - guides/many-processes.md
  - Reference:
      - Overview: reference/index.md
      - Recurrent networks:
          - reference/recurrent.md
          - reference/cells.md
          - reference/masks.md
          - reference/scan.md
          - reference/pytorch.md
      - Models and training:
          - reference/modules.md
          - reference/layers.md
          - reference/functional.md
          - reference/losses.md
          - reference/optim.md
          - reference/data.md
          - reference/distributed.md
      - Tensors:
          - reference/tensors.md
          - reference/functions.md
      - Running:
          - reference/devices.md
          - reference/nvidia.md
          - reference/precision.md
          - reference/capture.md
          - reference/environment.md
          - reference/command-line.md
      - Files:
          - reference/files.md
          - reference/c.md
      - More:
          - reference/migrating.md
          - reference/examples.md
          - reference/benchmarks.md
          - reference/platforms.md
  - Questions: questions.md
  - How it works:
      - how-it-works/architecture.md
      - how-it-works/internals.md
      - how-it-works/gpu.md
      - contributing.md
  - Changelog: changelog.md
