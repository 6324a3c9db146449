site_name: talweg
theme: readthedocs
strict: true
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - lazy.md
  - optimizers.md
  - choosing.md
  - wrappers.md
  - averaging.md
  - schedules.md
  - checkpoints.md
  - missing.md
  - config.md
  - migrating.md
  - distributed.md
  - versions.md
  - own-rule.md
  - performance.md
  - reference.md
  - development.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            separate_signature: true
            # An algorithm's docstring may explain arguments that its constructor passes on.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
