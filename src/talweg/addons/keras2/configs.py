"""The schedules and optimizers within a config that Addons' `get_config` wrote."""

from typing import Any

import keras

from talweg._core import checks

_REGISTERED_BY_ADDONS = "Addons>"
# Early versions of Keras 2 named no module.
_KERAS_MODULES = (None, "keras.optimizers.legacy", "keras.optimizers.schedules")
# Keras 3 would warn that it ignores this `decay`, and fail to call a schedule of this `name`.
_IDLE_SETTINGS = [("decay", 0), ("name", None)]


def revived(value: Any) -> Any:
    """The object, if `value` is the config of one from Keras 2 or Addons. Else `value` itself."""
    if not (isinstance(value, dict) and (cls := _class_of(value))):
        return value
    settings = [setting for setting in value["config"].items() if setting not in _IDLE_SETTINGS]
    return cls.from_config({name: revived(part) for name, part in settings})


def _class_of(serialized: dict[str, Any]) -> Any:
    name = serialized.get("registered_name") or serialized.get("class_name", "")
    if name.startswith(_REGISTERED_BY_ADDONS):
        # Each is registered with Keras under its name in Addons, behind this prefix.
        ours = keras.saving.get_registered_object(
            name.replace(_REGISTERED_BY_ADDONS, "talweg>Addons")
        )
        return ours or checks.reject("registered_name", name, "that of a class in `tfa.optimizers`")
    if serialized.get("module") not in _KERAS_MODULES:
        return None
    return vars(keras.optimizers.schedules).get(name) or vars(keras.optimizers).get(name)
