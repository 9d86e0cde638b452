import pytest

from tierkv.lint.kinds import kind_of


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ("2025-03-04T10:22:33Z", "time"),
        ("March 4, 2025 9:05 PM", "time"),
        ("1741083753", "time"),
        ("2025-03-04", "date"),
        ("Tuesday, March 4", "date"),
        ("1,204.50", "number"),
        ("ana@example.com", "email"),
        ("https://example.com/a", "url"),
        ("373e518b-f349-360e-3c8a-58969d31e1ae", "id"),
        ("Zoë de la Cruz", "name"),
        ("where is my parcel", "text"),
        ("", "whitespace"),
    ],
)
def test_a_value_is_named_by_its_look(value, kind):
    assert kind_of([value], "") == kind


def test_a_label_tells_a_lower_case_name_from_text():
    assert (kind_of(["ana"], "Username:"), kind_of(["ana"], "Plan:")) == ("name", "text")
