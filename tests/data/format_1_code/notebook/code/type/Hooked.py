import bdh
import flax.linen as nn


class Hooked(bdh.BDH):
    def setup(self):
        super().setup()
        self.gain = bdh.param(self, "gain", nn.initializers.ones, (self.config.n_embd,), role="no_decay")
        self.second = bdh.BDHLayer(n_embd=self.config.n_embd, n_head=1, dropout=0.2)

    def embedded(self, tokens, mask):
        return super().embedded(tokens, mask)[..., ::-1]

    def features(self, tokens, state=None, **options):
        v, state = super().features(tokens, state, **options)
        alone, _ = self.second(v.reshape(-1, 1, v.shape[-1]), train=options.get("train", False))
        return self.gain * alone.reshape(v.shape), state

    def readout(self, v):
        return v @ self.embed.T
