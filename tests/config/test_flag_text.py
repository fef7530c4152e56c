"""What is typed in a flag arrives as it was typed."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bdh
from bdh.config.values import Text
from bdh.runs.sweeps import parse_vary

quickly = settings(max_examples=60, derandomize=True, database=None, deadline=None)
awkward = st.text(" \n\t,[](){}*ab01:#\\", min_size=1, max_size=8)


def flag(key, text):
    return bdh.load_config({key: Text(text)})[key]


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *(("generation.stop", text, (text,)) for text in ("[END]", "a, b", "\nuser:", "[1]", "(a)", "'", "None", " ")),
        ("generation.stop", '["a, b", "\\n"]', ("a, b", "\n")),
        ("generation.stop", "['a']", ("a",)),
        ("generation.stop", "[]", ()),
        ("dataset.validation_files", "[ab]*.txt", ("[ab]*.txt",)),
        ("dataset.validation_files", "[old] held.txt", ("[old] held.txt",)),
        ("dataset.languages", "en, de", ("en", "de")),
        ("dataset.text_fields", "[id]", ("[id]",)),
        ("dataset.text_fields", '["Name, full"]', ("Name, full",)),
        ("training.profile_steps", "10,15", (10, 15)),
        ("model.alibi_slopes", "[1, 0.5, 0.25, 0]", (1, 0.5, 0.25, 0)),
        ("model.alibi_slopes", "1,0.5,0.25,0", (1, 0.5, 0.25, 0)),
        ("optimizer.grad_clip_norm", "None", None),
        ("optimizer.learning_rate", "1", 1.0),
        ("training.epochs", "1e2", 100),
        ("model.fused_kernels", "false", False),
        ("generation.prompt", "None", "None"),
        ("generation.prompt", "12", "12"),
        ("runtime.memory", "Exclusive", "exclusive"),
        *(("task.a", text, text) for text in ("007", "00", "nan", "inf", "1_000", "0x1f", "1 # 2", " 5", "{1}", "(1)")),
        *(("task.a", text, text) for text in ("a,b", "[a]", "1+2j", "...", "1,000", "٣", "[" * 5000 + "]" * 4999)),
        ("task.a", "3", 3),
        ("task.a", "-1e-3", -0.001),
        ("task.a", "True", True),
        ("task.a", "1,2", (1, 2)),
        ("task.a", '[1, null, "b"]', [1, None, "b"]),
        ("task.a", '"3"', "3"),
    ],
    ids=lambda given: str(given)[:20],
)
def test_a_flag_takes_its_options_type_and_keeps_its_text(key, text, value):
    found = flag(key, text)
    assert (found, type(found)) == (value, type(value))


@quickly
@given(st.lists(awkward, min_size=1, max_size=3))
def test_any_texts_can_be_given_alone_or_as_a_quoted_list(texts):
    if "".join(texts[0].split()) != "[]":
        assert flag("generation.stop", texts[0]) == (texts[0],)
    assert flag("generation.stop", json.dumps(texts)) == tuple(texts)
    assert parse_vary([f"generation.prompt={json.dumps(texts)}"]) == {"generation.prompt": texts}


@pytest.mark.parametrize(
    ("key", "listed", "values"),
    [
        ("dataset.template", "Ask: {q} Say: , Q: {q} A: ", ["Ask: {q} Say: ", " Q: {q} A: "]),
        ("dataset.field_separator", " ,\n", [" ", "\n"]),
        ("generation.stop", '\nuser:, ["a", "b"]', ["\nuser:", '["a", "b"]']),
        ("model.memory", "hebbian, delta", ["hebbian", "delta"]),
        ("config", "a.py, b.py", ["a.py", "b.py"]),
        ("task.a", "x , 007, 1, [1, 2] ,(3,4)", ["x ", " 007", "1", "[1, 2]", "(3,4)"]),
    ],
)
def test_vary_keeps_the_spaces_of_text_alone(key, listed, values):
    assert parse_vary([f"config.{key}={listed}"]) == {key: values}
