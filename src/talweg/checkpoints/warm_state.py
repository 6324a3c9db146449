"""The optimizer's part of a warm start."""

from collections import Counter
from typing import Any

from talweg._core.keras_hooks.watching import own_writes, report_load
from talweg.checkpoints import optimizers
from talweg.checkpoints.moving import Source, assign
from talweg.engine.chain.accumulation import LOG_COUNT
from talweg.store.formats.contents import Contents

LEFT = "left"
_OF_RATE = "learning_rate", "rate_scale"


def load_state(
    model: Any, place: str, optimizer: Any, contents: Contents, sources: dict[int, Source]
) -> str:
    """Slots go with their weights, and counters are taken over."""
    now = optimizers.describe(optimizer, model)
    saved = _saved_description(place, now, contents, sources)
    if isinstance(saved, str):
        return f"{LEFT}, as {saved}"
    keys = {owner: f"{place}/vars/{position}" for position, owner in enumerate(_numbered(saved))}
    rates = {id(variable) for variable in optimizer.variables if variable.name in _OF_RATE}
    moves = (source.move for source in sources.values())
    reorderings = [m for m in moves if m and not isinstance(m.old_places, slice)]
    loads = []
    for slot, (weight, role, number) in zip(
        optimizers.stored_variables(optimizer), _numbered(now), strict=True
    ):
        source = None if weight is None else sources.get(weight)
        if weight is not None and source is None:
            continue
        key = keys.get((source and source.key, role, number), "")
        if key in contents.arrays and id(slot) not in rates:
            move = source.move if source else None
            # A factor of Adafactor's may have an entry for each token, and not say whose it is.
            others = reorderings if source is None else [move] if move and move.axis else []
            loads.append((slot, key, move, others))
    loaded = 0
    with own_writes():
        for slot, key, move, others in loads:
            value, shape = contents.lazily(key), tuple(slot.shape)
            if move and move.fits(value.shape, shape):
                assign(slot, value, move)
            elif value.shape == shape and not any(each.lengths[1] in shape for each in others):
                assign(slot, value, None)
            else:
                continue
            loaded += 1
            if move and not move.axis and slot.name.endswith(LOG_COUNT) and slot.numpy():
                slot.assign(move.lengths[1] + 1)  # the logged ids are the old rows': so, any row
    report_load(model.weights)
    return f"{loaded} of its {len(now['owners'])} variables loaded"


def _numbered(description: optimizers.Description) -> list[tuple[Any, str, int]]:
    """Each variable's weight and role, and how many before it have the same two."""
    seen, numbered = Counter[tuple[Any, str]](), []
    for weight, role in description["owners"]:
        numbered.append((weight, role, seen[weight, role]))
        seen[weight, role] += 1
    return numbered


def _saved_description(
    place: str, now: optimizers.Description, contents: Contents, sources: dict[int, Source]
) -> optimizers.Description | str:
    """With arrays' keys for weights; or why there is none that fits."""
    details, main = contents.details, contents.manifest["optimizer"]
    saved = details.get("optimizers", {"optimizer": main} if main else {}).get(place)
    if saved is None or f"{place}/vars/0" not in contents.arrays:
        return "the checkpoint has none for it"
    if saved["classes"] != now["classes"]:
        return f"the checkpoint's is that of {saved['classes']}"
    if now["weights"] is None:
        return "it is not built yet"
    if details:
        keys = dict(enumerate(details["weights"]))
        return {"owners": [(keys.get(weight), role) for weight, role in saved["owners"]]}
    # A file of talweg 0.1 does not say whose its state is, so the optimizers must be alike.
    count = sum(key.removeprefix(f"{place}/vars/").isdigit() for key in contents.arrays)
    if count != len(now["owners"]) or not all(weight in sources for weight in now["weights"]):
        return "this older checkpoint does not say which weights its state belongs to"
    keys = {weight: source.key for weight, source in sources.items()}
    return {"owners": [(keys.get(weight), role) for weight, role in now["owners"]]}
