"""All that goes past Keras's public interface: private attributes, patches and stack walks.

`tests/core` names each hook, and fails if one appears outside this folder.
"""
