"""Drafts must change the number of steps and nothing else."""

import itertools

import pytest

from support.engines import never_stopping
from support.pictures import picture, user
from vlmc.api import Model
from vlmc.engine.drafting import Drafter

MESSAGES = [user(picture(200, 120), "Describe the Moon.")]


@pytest.mark.parametrize("name", ["llava_next", "qwen2_5_vl", "qwen3_5", "qwen3_5_moe"])
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1.0, "seed": 4, "repetition_penalty": 1.1}]
)
def test_right_and_wrong_guesses_give_the_plain_answer(zoo, monkeypatch, name, options):
    options = {"max_tokens": 100} | options
    plain = Model(never_stopping(zoo.engine(name, speculate=False)))
    expected = plain.generate(MESSAGES, **options)
    start = expected.usage.prefill_tokens
    shapes = itertools.cycle([(3, 3), (3, 0), (7, 2), (15, 15), (3, 2), (0, 0)])

    def propose(drafter):
        length, right = next(shapes)
        truth = (expected.token_ids + [7] * 16)[len(drafter._tokens) - start :]
        return [token if i < right else (token + 1) % 390 for i, token in enumerate(truth[:length])]

    monkeypatch.setattr(Drafter, "propose", propose)
    engine, steps = never_stopping(zoo.engine(name)), []
    step = engine.executor.step
    monkeypatch.setattr(engine.executor, "step", lambda batch: steps.append(batch) or step(batch))
    actual = Model(engine).generate(MESSAGES, **options)
    assert (actual.token_ids, actual.text) == (expected.token_ids, expected.text)
    assert any(batch[0].wanted == 4 for batch in steps)
    assert len(steps) < len(expected.token_ids) == 100

    # What it left in the prefix cache must be as sound as what plain decoding leaves.
    monkeypatch.undo()
    later = [*MESSAGES, {"role": "assistant", "content": actual.text}, user("More.")]
    assert Model(engine).generate(later, **options).text == plain.generate(later, **options).text


def test_a_repeated_passage_is_proposed_in_growing_pieces():
    tokens = [*range(100, 140), 7, 110, 111]
    drafter = Drafter(tokens)
    assert drafter.propose() == []
    tokens.append(112)
    assert drafter.propose() == [113, 114, 115]
    drafter.learn(3, 3)
    tokens += [113, 114, 115, 116]
    assert drafter.propose() == list(range(117, 124))


def test_wrong_guesses_make_it_ask_for_a_longer_match():
    drafter = Drafter([1, 2, 3, 4, 5, 6, 7, 9, 2, 3, 4])
    assert drafter.propose() == [5, 6, 7]
    drafter.learn(3, 0)
    assert drafter.propose() == []
