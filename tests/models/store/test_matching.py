import pytest

from warmlm.models.store.matching import match_name, nearest_names

NAMES = ["acme/Tiny-Instruct", "acme/Big-GGUF:Q4_K_M", "acme/Twin", "zenith/Twin", "llama3.2:1b", "poet.gguf", "a", "A"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("tiny-instruct", "acme/Tiny-Instruct"),
        ("hf.co/ACME/tiny-instruct:latest", "acme/Tiny-Instruct"),
        ("big-gguf", "acme/Big-GGUF:Q4_K_M"),
        ("acme/Big-GGUF:q4_k_m", "acme/Big-GGUF:Q4_K_M"),
        ("poet", "poet.gguf"),
        ("A:latest", "A"),
        *(
            (typed, None)
            for typed in ("Twin", "llama3.2", "acme/Big-GGUF:Q8_0", "other/Tiny-Instruct", "tiny", "", " ")
        ),
    ],
)
def test_a_name_is_found_only_where_it_has_one_meaning(typed, meant):
    assert match_name(typed, NAMES) == meant


def test_an_ambiguous_or_unknown_name_gets_the_nearest():
    assert nearest_names("twin", NAMES) == ["acme/Twin", "zenith/Twin"]
    assert nearest_names("tiny-instrct", NAMES) == ["acme/Tiny-Instruct"]
    assert nearest_names("llama3.2", NAMES) == ["llama3.2:1b"]
    assert nearest_names("gpt-4o", NAMES) == []
