"""SmolLM2-135M-Instruct, with its real weights and tokenizer."""

import pytest
import torch

from tests.connector.models import generate, own_cache
from tierkv import Reason
from tierkv.cli.demo import DEFAULT_MODEL
from tierkv.connector.transformers.pretrained import load_model
from tierkv.demo.document import handbook
from tierkv.demo.questions import encode

DOCUMENT = handbook()[:900]


@pytest.fixture(scope="module")
def smol():
    return load_model(DEFAULT_MODEL)


def test_logits_from_disk_equal_those_from_transformers_own_cache(smol, wrapped, tmp_path):
    model, tokenizer = smol
    first, second = (
        encode(tokenizer, DOCUMENT, question)["input_ids"].to(model.device) for question in ("Why?", "Where?")
    )
    wanted = generate(model, second, tokens=8, cache=own_cache(model, first, 192))

    generate(wrapped(model, tmp_path, block_tokens=64), first, tokens=1)
    found = generate(wrapped(model, tmp_path, block_tokens=64), second, tokens=8)

    assert model.tierkv.last.hits[0].by_tier["disk"] == 192
    assert torch.equal(torch.stack(found.logits), torch.stack(wanted.logits))


def test_a_warmed_system_prompt_hits_and_explain_shows_where_another_parts_from_it(smol, wrapped):
    model, tokenizer = smol
    wrapped(model, tokenizer=tokenizer, block_tokens=16)
    system = [{"role": "system", "content": DOCUMENT[:500]}]
    (pin,) = model.tierkv.warm_up([system])
    chat = tokenizer.apply_chat_template([*system, {"role": "user", "content": "Hello"}], return_tensors="pt")
    generate(model, chat["input_ids"].to(model.device), tokens=1)
    assert model.tierkv.last.cached_tokens == pin.tokens > 100

    edited = [{"role": "system", "content": DOCUMENT[:500].replace("two wind", "three wind")}]
    why = model.tierkv.explain(edited)
    assert (why.reason, "three" in why.text, "Handbook" in why.text) == (Reason.DIVERGES, True, False)
    assert model.tierkv.prefetch(system).tokens == pin.tokens
    assert model.tierkv.delete(system) > 0
    assert model.tierkv.explain(system).reason == Reason.DELETED
