"""The entry point of the `talweg` command, which must start at once and without a back end."""

import sys
from importlib.util import find_spec, module_from_spec


def main() -> int:
    # `import talweg` would import Keras. The command imports the modules that it needs itself.
    spec = find_spec("talweg")
    assert spec is not None  # both come in one wheel
    sys.modules.setdefault("talweg", module_from_spec(spec))
    from talweg import cli

    return cli.main()
