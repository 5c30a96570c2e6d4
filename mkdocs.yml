site_name: nnmod
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
hooks: [docs/reference.py]
exclude_docs: "*.py*"
extra_css: [style.css]
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: null
            filters: ["!^_", "!^(updateOutput|updateGradInput|accGradParameters|backpropagate)$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - nnmod: index.md
  - Getting started:
      - concepts.md
      - quickstart-zh.md
      - porting.md
  - Training:
      - train-a-model.md
      - training.md
      - fine-tuning.md
      - data.md
      - tools.md
  - Layers:
      - layers.md
      - recurrent-and-graphs.md
      - transformers.md
      - write-a-layer.md
      - auto-modules.md
  - Optimizers:
      - choose-an-optimizer.md
      - optim.md
  - Model files:
      - load-an-old-model.md
      - files.md
      - caffe.md
      - matconvnet.md
      - onnx.md
      - onnx-import.md
      - command-line.md
  - Speed and scale:
      - performance.md
      - gpu.md
      - distributed.md
      - architecture.md
  - Reference:
      - reference/core.md
      - reference/layers.md
      - reference/criterions.md
      - reference/optim.md
      - reference/training.md
