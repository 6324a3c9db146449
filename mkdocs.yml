site_name: talweg
theme: readthedocs
extra_css: [style.css]
strict: true
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Get started: index.md
  - Guides:
      - recommender.md
      - every-day.md
      - fine-tuning.md
      - preemption.md
      - missing.md
      - migrating.md
  - Topics:
      - lazy.md
      - catching-up.md
      - sampled-softmax.md
      - kernels.md
      - optimizers.md
      - choosing.md
      - groups.md
      - partition.md
      - wrappers.md
      - averaging.md
      - schedules.md
      - monitoring.md
      - checkpoints.md
      - config.md
      - distributed.md
      - versions.md
      - own-rule.md
  - Reference:
      - troubleshooting.md
      - API:
          - reference.md
          - reference/optimizers.md
          - reference/wrappers.md
          - reference/schedules.md
          - reference/training.md
          - reference/checkpoints.md
          - reference/missing.md
          - reference/config.md
          - reference/addons.md
          - reference/engine.md
      - checkpoint-format.md
      - performance.md
      - development.md
exclude_docs: |
  reference/docstrings.py
  __pycache__/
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
            extensions: [docs/reference/docstrings.py]
            # Internal hooks are left out. Those of release 0.1 still work, but not for new code.
            filters:
              - "!^_[^_]"
              - "!^(apply_pairs|apply_inner|with_table_rows|quiet_tables|settle|start|position)$"
              - "!^(run_if|rate_scope|step_and_average|start_state|build_state|end_fit)$"
              - "!^(share|lazily_averaged|update_averages|keep_live_non_trainable|interleaved_slots)$"
              - "!^(named_state|load_named_state|option_defaults|keeps_stray_rows|stored_variables)$"
              - "!^(on_.*|get_state|set_state)$"
            # An algorithm's docstring may explain arguments that its constructor passes on.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
