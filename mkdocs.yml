site_name: tfd
site_dir: build/site
use_directory_urls: false # So that the built pages open from disk.

nav:
  - Getting started:
      - index.md
      - start/from-tf-data.md
      - start/from-tfd-utils.md
  - Guides:
      - guides/reading.md
      - guides/batches.md
      - guides/images.md
      - guides/speech-and-video.md
      - guides/training.md
      - guides/choosing.md
      - guides/streaming.md
      - guides/pytorch.md
      - guides/lightning.md
      - guides/accelerate.md
      - guides/transformers.md
      - guides/jax.md
      - guides/tar.md
      - guides/webdataset.md
      - guides/tfds.md
      - guides/robots.md
      - guides/remote.md
      - guides/compression.md
      - guides/ray.md
      - guides/writing.md
      - guides/convert.md
      - guides/datasets.md
      - guides/indexes.md
      - guides/large-datasets.md
      - guides/integrity.md
      - guides/troubleshooting.md
  - Reference:
      - reference/api.md
      - reference/cli.md
      - reference/environment.md
      - reference/benchmarks.md
  - Internals:
      - internals/architecture.md
      - internals/index-format.md

theme:
  name: material
  font: false # Web fonts come from another server.
  features: [content.code.copy, navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false # Only the source is read, so the extension need not be built.
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_", "!^(by_input|of|ranges)$", "^__(len|getitem|contains|iter)__$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
