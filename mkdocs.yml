site_name: jqnn
site_description: Functional quantization for JAX
strict: true
use_directory_urls: false  # so that the built site also opens from a folder

theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: indigo
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: indigo

extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - def_list
  - tables
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocs-jupyter: {include: ["*.ipynb"], include_source: true}
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            filters: ["!^_", "^__call__$", "!^tree_(un)?flatten", "!^set_view$"]
            heading_level: 1
            inherited_members: true
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false
            show_symbol_type_toc: true

nav:
  - Start:
      - index.md
      - tutorial.md
      - guides/migration.md
      - Notebooks:
          - notebooks/01_quick_start.ipynb
          - notebooks/02_ops_and_runtimes.ipynb
          - notebooks/03_sweeps_and_mixed_precision.ipynb
          - notebooks/04_training.ipynb
          - notebooks/05_cnn_3d.ipynb
          - notebooks/06_language_model.ipynb
          - notebooks/07_your_own_method.ipynb
  - Guides:
      - Shrink a model:
          - guides/models.md
          - guides/hugging-face.md
          - guides/zoo.md
          - guides/language-models.md
          - guides/parameters.md
          - guides/sharding.md
          - guides/command.md
      - Repair accuracy:
          - guides/accuracy.md
          - guides/recipes.md
      - Train:
          - guides/training.md
          - guides/adapters.md
          - guides/backward.md
          - guides/layers.md
      - Run experiments:
          - guides/sweeps.md
          - guides/ops.md
          - guides/integerize.md
      - Deploy:
          - guides/onnx.md
          - guides/tflite.md
          - guides/language-export.md
          - guides/importing.md
          - guides/accelerators.md
      - Extend:
          - guides/methods.md
  - Concepts:
      - concepts/quantization.md
      - concepts/auto.md
      - concepts/formats.md
      - concepts/arithmetic.md
      - concepts/glossary.md
      - concepts/benchmarks.md
      - concepts/speed.md
      - concepts/architecture.md
  - Reference:
      - reference/jqnn.md
      - reference/ops.md
      - reference/calibration.md
      - reference/interop.md
      - reference/zoo.md
      - reference/nnx.md
      - reference/linen.md
      - reference/testing.md
      - reference/operators.md
      - reference/file-format.md
      - reference/limits.md
