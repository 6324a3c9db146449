"""Install a built wheel and the committed tree, and train with each outside the checkout."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROGRAM = """
import os, pathlib, talweg, keras, numpy as np
package = pathlib.Path(talweg.__file__).parent
assert package.parent == pathlib.Path(os.environ["PYTHONPATH"]), package
assert (package / "py.typed").exists()
model = keras.Sequential([talweg.layers.SparseEmbedding(3, 1, embeddings_initializer="ones")])
model.compile(talweg.optimizers.LazyAdam(0.25), "mse")
model.fit(np.array([1]), np.zeros((1, 1)), verbose=0)
np.testing.assert_allclose(model.get_weights()[0].ravel(), [1, 0.75, 1], atol=1e-5)
"""


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "-q", "--no-deps"], check=True)


with tempfile.TemporaryDirectory() as folder:
    pip("wheel", ROOT, "--wheel-dir", folder)
    sources = {"wheel": next(Path(folder).glob("*.whl"))}
    if (ROOT / ".git").exists():
        sources["git"] = f"git+{ROOT.as_uri()}"
    for name, source in sources.items():
        target = str(Path(folder, name))
        pip("install", source, "--target", target)
        environment = {**os.environ, "PYTHONPATH": target, "KERAS_BACKEND": "jax"}
        subprocess.run([sys.executable, "-c", PROGRAM], cwd=folder, env=environment, check=True)
        print(f"The {name} install trains.")
