"""Section 7.1: tune two clones of an English–German model on French and on Czech, and join them without training."""

from common import Lab

import bdh

lab = Lab.from_flags(__doc__)
models = {"base (de)": lab.translator()}
steps = bdh.load_config(*lab.sources()).training.max_iters // (16 if lab.size == "long" else 2)
for language in ("fr", "cs"):
    changes = {"training.init_from": str(lab.out / "base"), "training.max_iters": steps}
    models[f"clone ({language})"] = lab.translator(f"clone-{language}", language, changes)
if not (lab.out / "merged").exists():
    bdh.merge(lab.out / "clone-fr", lab.out / "clone-cs", lab.out / "merged")
models["merged"] = bdh.load(lab.out / "merged")

directions = [(other, "en") for other in ("de", "fr", "cs")] + [("en", other) for other in ("de", "fr", "cs")]
results = {
    name: {f"{source} to {target}": lab.target_loss(lm, source, target) for source, target in directions}
    for name, lm in models.items()
}
lab.publish("merging", results)
