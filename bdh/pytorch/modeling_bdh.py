"""BDH for Hugging Face's transformers. Its cache is the synapses ρ, so a token costs the same at any position."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from .torch_bdh import BDH, Options, State

_CHUNK = 256  # tokens that read each other through their scores
_CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"  # by version


class BDHConfig(PreTrainedConfig):
    """Its keys are the fields of `Options`."""

    model_type = "bdh"
    keys_to_ignore_at_inference = (_CACHE,)
    attribute_map = {"hidden_size": "n_embd", "num_hidden_layers": "n_layer", "num_attention_heads": "n_head"}  # noqa: RUF012


class BDHCache:
    is_compileable = False

    def __init__(self, state: State, seen: int) -> None:
        self.state, self.seen = state, seen

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.seen

    def reorder_cache(self, rows: Tensor) -> None:
        rho, keys, position = self.state
        self.state = State([each[rows] for each in rho], [each[rows] for each in keys], position[rows])


class BDHForCausalLM(PreTrainedModel, GenerationMixin):
    config_class, base_model_prefix = BDHConfig, "model"
    _is_stateful = True  # ρ cannot be rolled back, as assisted generation needs
    accepts_loss_kwargs = False  # so that a Trainer averages accumulated losses itself

    def __init__(self, config: BDHConfig) -> None:
        super().__init__(config)
        self.model = BDH(Options(**{field.name: getattr(config, field.name) for field in dataclasses.fields(Options)}))
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.model.embed

    def set_input_embeddings(self, embed: nn.Embedding) -> None:
        self.model.embed = embed

    def get_output_embeddings(self) -> nn.Linear:
        return self.model.lm_head

    def set_output_embeddings(self, lm_head: nn.Linear) -> None:
        self.model.lm_head = lm_head

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        cache: BDHCache | None = None,
        past_key_values: BDHCache | None = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        **_: Any,
    ) -> CausalLMOutputWithPast:
        """`attention_mask` may cover the cached tokens too. `labels` are the ids themselves, or −100 for no loss."""
        before, length = cache or past_key_values, input_ids.shape[1]
        use_cache = labels is None if use_cache is None else use_cache
        mask = None if attention_mask is None else attention_mask[:, -length:].bool()
        state, pieces = before and before.state, []
        for first in range(0, length, _CHUNK):
            span, remember = slice(first, first + _CHUNK), use_cache or first + _CHUNK < length
            piece, state = self.model(input_ids[:, span], state, None if mask is None else mask[:, span], remember)
            pieces.append(piece)
        logits, loss = torch.cat(pieces, 1), None
        if labels is not None:
            targets = labels[:, 1:] if mask is None else labels[:, 1:].masked_fill(~(mask[:, 1:] & mask[:, :-1]), -100)
            loss = functional.cross_entropy(logits[:, :-1].float().flatten(0, 1), targets.flatten())
        after = BDHCache(state, length + (before.seen if before else 0)) if state else None
        output = CausalLMOutputWithPast(loss=loss, logits=logits, **{_CACHE: after})
        return output.to_tuple() if return_dict is False else output

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, use_cache: bool = True, **kwargs: Any
    ) -> dict[str, Any]:
        cache = kwargs.get(_CACHE)
        unread = input_ids[:, cache.seen :] if cache else input_ids
        return {"input_ids": unread, "attention_mask": attention_mask, "cache": cache, "use_cache": use_cache}
