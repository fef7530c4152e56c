"""Section 7.2: train with attention's keys and values detached.

A model translates to the extent that the right source gives a lower loss than the source of another sentence.
"""

from common import Lab

lab = Lab.from_flags(__doc__)
models = {"full": lab.translator(), "detached": lab.translator("detached", changes={"model.detach_attention": True})}
results = {
    name: {
        f"{source} to {target}": {
            "right source": lab.target_loss(lm, source, target),
            "wrong source": lab.target_loss(lm, source, target, mismatched=True),
        }
        for source, target in (("de", "en"), ("en", "de"))
    }
    for name, lm in models.items()
}
lab.publish("no_bptt", results)
