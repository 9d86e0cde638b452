"""The guards alone, with no embedding to stop what they let by."""

import pytest

from tierkv.responses.guards import differ
from tierkv.responses.wording import Wording


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("The patient has a cough and no fever.", "The patient has no cough and a fever."),
        ("List users who are active and not verified", "List users who are not active and verified"),
        ("Keep the logs, do not keep the backups", "Do not keep the logs, keep the backups"),
        ("Which foods can dogs eat but cats cannot eat?", "Which foods can dogs not eat but cats can eat?"),
        ("A pizza with ham and without olives", "A pizza without ham and with olives"),
        ("Tell him not to come", "Don't tell him to come"),
        ("Why are not all metals magnetic?", "Why are all metals not magnetic?"),
        ("Do owls hunt hawks?", "Do hawks hunt owls?"),
        ("Do owls hunt hawks?", "Are owls hunted by hawks?"),
        ("Do crabs feed on octopuses?", "Do octopuses eat crabs?"),
        ("How can I pay?", "How can I be paid?"),
        ("Can I sue my employer?", "Can my employer sue me?"),
        ("How much do I owe you?", "How much do you owe me?"),
        ("Trains to York from Leeds", "Trains from York to Leeds"),
        ("Trains to York", "Trains from York"),
        ("A tablespoon is how many teaspoons?", "How many tablespoons are in a teaspoon?"),
        ("Who is the king's wife's brother?", "Who is the wife of the king's brother?"),
        ("My neighbour's tree fell on my fence", "My tree fell on my neighbour's fence"),
        ("Can only admins delete posts?", "Can admins only delete posts?"),
        ("What are the steps for renewing my passport?", "How do I renew my passport online?"),
        ("How do I make a kite?", "How do I use a kite?"),
        ("What is the best way to clean a couch?", "How do I clean a white sofa?"),
        ("Who owns the club?", "Who owned the club?"),
        ("How do I draw a plan?", "How do I draw a plane?"),
    ],
)
def test_texts_that_need_different_answers_differ(one, other):
    assert differ(Wording(one), Wording(other))
    assert differ(Wording(other), Wording(one))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("The patient has a cough and no fever.", "A patient has a cough but no fever."),
        ("Why won't my car start?", "Why does my car not start?"),
        ("Do owls hunt hawks?", "Are hawks hunted by owls?"),
        ("Trains to York from Leeds", "Trains from Leeds to York"),
        ("Give me a cake recipe.", "I'd like a recipe for a cake."),
        ("How do I make the text bigger in Word?", "In Word, how can I make text larger?"),
        ("Write a short and polite note.", "Please draft a short, polite note."),
    ],
)
def test_rewordings_do_not_differ(one, other):
    assert not differ(Wording(one), Wording(other))


@pytest.mark.parametrize("text", ["", "?", "by", "not", "is made by", "was, and by of 's", "a no " * 400])
def test_any_text_is_the_same_as_itself(text):
    assert not differ(Wording(text), Wording(text))
