"""A checkpoint folder with small text files standing in for models."""

from talweg.store.folder import Folder
from talweg.store.index import INDEX_NAME, ROLES
from talweg.store.names import delta_suffix
from talweg.store.ranking import Policy
from talweg.store.reading import file_of


class Store:
    def __init__(self, path, keep_best=2, keep_latest=1, mode="min", compare_fn=None):
        self.reports, self.writes = [], 0
        policy = Policy(mode, keep_best, keep_latest, compare_fn)
        self.folder = Folder(path, policy, self.reports.append)

    def save(self, step, score=None, roles=None, name="model", content=None, on=None, then=None):
        """`on` is the candidate that it is a delta on; `then` is called once it is written."""

        def write(path):
            self.writes += 1
            path.write_text(content or f"step {step}")
            if then:
                then()

        roles = roles or ["latest" if score is None else "best"]
        suffix = delta_suffix(file_of(on)) if on else ".keras"
        return self.folder.offer(name, step, score, roles, suffix, write)

    def listed(self, role, name="model"):
        with self.folder.reading() as view:
            candidates = view.candidates(name, role)
            assert not any(map(view.damage, candidates))
        return candidates

    def steps(self, role, name="model"):
        return [candidate.step for candidate in self.listed(role, name)]

    def state(self):
        return {role: self.steps(role) for role in ROLES}

    def files(self):
        return set(self.folder.place.names()) - {INDEX_NAME, ".talweg-lock"}


def on_disk(path):
    return {p.name for p in path.iterdir()} - {INDEX_NAME, ".talweg-lock"}
