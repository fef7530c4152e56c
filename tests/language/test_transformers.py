"""The export for transformers, opened by the real library, against the JAX model."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bdh
from bdh.cli import main
from bdh.language.architectures import make_model
from bdh.language.text import subwords
from bdh.language.tokenizers import ByteTokenizer, CharTokenizer, read_tokenizer
from bdh.runs.configs import compose
from bdh.runs.exchange import write_run
from bdh.training.lineage import Lineage
from bdh.training.run_folder import RunFolder
from tests.helpers import TEXT, TINY, tiny

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytestmark = pytest.mark.thorough

PROMPTS = ["3 dragons hatch from 1 eggs.\n4", "7", TEXT[:300].strip()]


@pytest.fixture(autouse=True)
def _own_modules(monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / "modules"
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(folder))


def made(kind):
    if kind == "char":
        (tokenizer := CharTokenizer.empty(True).reader(growing=True)).encode_pieces([TEXT + "<eos>龍"])
        return tokenizer
    if kind == "pretrained":
        inner = transformers.GPT2Tokenizer().train_new_from_iterator([TEXT], 300)
        inner.save_pretrained("pretrained")
        return read_tokenizer(Path("pretrained/tokenizer.json"))
    return ByteTokenizer() if kind == "byte" else subwords.learn(TEXT.splitlines(), 340, ["<T:en>"])


def exported(kind, dataset=(), **options):
    """A model whose random weights are large enough for every part to matter."""
    tokenizer = made(kind)
    config = compose([TINY, {"model": {"n_layer": 2, **options}, "dataset": dict(dataset)}])
    model = make_model(config.model, tokenizer.vocab_size, 16)
    variables = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 1), int))
    variables = {**variables, "params": jax.tree.map(lambda w: 15 * w, variables["params"])}
    write_run(RunFolder("run"), config, variables, tokenizer, Lineage(complete=False))
    assert main(["export", "--workdir=run", "--format=transformers", "--output=hub"]) == 0
    opened = (
        each.from_pretrained("hub", trust_remote_code=True)
        for each in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    return bdh.load("run"), *opened


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("char", {"rotary_embedding": "alibi", "shifted_heads": 1}),
        ("byte", {"rotary_embedding": "rope", "activation": "top_k", "top_k": 6}),
        ("subword", {"rotary_embedding": "rope_alibi", "shifted_heads": 2, "share_weights": False}),
        ("pretrained", {"rotary_embedding": "pope", "shifted_heads": 1, "activation": "gelu", "relu_threshold": 0.1}),
    ],
)
def test_logits_and_greedy_text_agree_in_a_padded_batch(kind, options):
    lm, model, tokenizer = exported(kind, **options)
    inputs, apply = tokenizer(PROMPTS, return_tensors="pt", padding=True), jax.jit(lm.model.apply)
    ids, mask = inputs["input_ids"].numpy(), inputs["attention_mask"].numpy().astype(bool)
    assert [row[real].tolist() for row, real in zip(ids, mask, strict=True)] == [
        lm.tokenizer.encode(each).tolist() for each in PROMPTS
    ]
    ours = np.asarray(apply(lm.variables, ids, mask=mask)[0])
    np.testing.assert_allclose(model(**inputs).logits.detach().numpy()[mask], ours[mask], atol=1e-3)

    lengths = []
    model.model.register_forward_pre_hook(lambda _, given: lengths.append(given[0].shape[1]))
    more = model.generate(**inputs, max_new_tokens=12)[:, ids.shape[1] :]
    texts = [prompt + lm.tokenizer.decode(row) for prompt, row in zip(PROMPTS, more.tolist(), strict=True)]
    assert [each.rstrip("\ufffd") for each in texts] == [
        each.rstrip("\ufffd") for each in lm.generate(PROMPTS, 12, temperature=0)
    ]
    assert lengths[-11:] == [1] * 11
    with_cache, without = (
        model.generate(**inputs, max_new_tokens=4, num_beams=2, use_cache=use) for use in (True, False)
    )
    assert with_cache.equal(without)

    pieces = st.sampled_from([*TEXT[:60].split(), " ", "  ", "\n", "<eos>", "<T:en>", "龍", "ÿ", "▁", "11"])

    @settings(derandomize=True, max_examples=100, deadline=None, database=None)
    @given(st.lists(pieces, min_size=1).map("".join))
    def check_tokens(text):
        assert (ids := tokenizer(text)["input_ids"]) == lm.tokenizer.encode(text).tolist()
        assert tokenizer.decode(ids).replace("<unk>", "\ufffd") == lm.tokenizer.decode(ids)

    check_tokens()


def test_it_is_fine_tuned_saved_and_opened_again():
    lm, model, tokenizer = exported("char", dropout=0.0)
    inputs = tokenizer([*PROMPTS[:2], "12 eggs"], return_tensors="pt", padding=True)
    optimizer, losses = torch.optim.AdamW(model.train().parameters(), 0.01), []
    for _ in range(10):
        (loss := model(**inputs, labels=inputs["input_ids"]).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    nats = np.concatenate([lm.score(text).losses for text in (PROMPTS[0], "12 eggs")])
    assert losses[0] == pytest.approx(nats.mean(), abs=1e-3) and losses[-1] < 0.7 * losses[0]
    model.save_pretrained("tuned")
    again = transformers.AutoModelForCausalLM.from_pretrained("tuned", trust_remote_code=True)
    assert again(**inputs).logits.equal(model.eval()(**inputs).logits)


@pytest.mark.slow
def test_the_cards_example_runs_without_bdh_or_jax():
    run = bdh.train(tiny({"dataset.tokenizer.type": "byte"}), "run")
    assert main(["export", "--workdir=run", "--format=transformers", "--output=hub"]) == 0
    card = Path("hub/README.md").read_text("utf-8")
    assert (
        f"{run.metrics['valid']['loss']:.3f} nats" in card
        and os.getcwd() not in card + Path("hub/config.json").read_text()
    )
    script = (
        "import sys; sys.modules.update(bdh=None, jax=None, flax=None); FOLDER = 'hub'\n"
        + re.findall("```python(.*?)```", card, re.S)[0]
    )
    environment = {**os.environ, "HF_MODULES_CACHE": "modules", "HF_HUB_OFFLINE": "1"}
    printed = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert printed.stdout == f"{bdh.load('run').generate(['The', 'Once'], 50, temperature=0)}\n", printed.stderr


def test_what_it_cannot_serve_is_refused_with_all_reasons_and_no_folder_is_touched(capsys):
    bdh.train(tiny({"model": {"memory": "delta", "decay": "gated"}, "training.max_iters": 1}), "run")
    for output, message in (("hub", "cannot serve model.memory=delta or model.decay=gated"), ("run", "empty folder")):
        assert main(["export", "--workdir=run", "--format=transformers", f"--output={output}"]) == 2
        assert message in capsys.readouterr().err
    assert os.listdir() == ["run"]
